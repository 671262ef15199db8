"""The embedding path: reading what really entered the model in each micro-batch.

The levels are "off", "embeddings", "layers", which also reads the norm of each layer's output, and "start", which is
"embeddings" for only the prefill and the step after it.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from tokenglass.engine.events import Batch, Phase, Projected
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.arrays import Floats
from tokenglass.engine.native.context import Context
from tokenglass.engine.tiles import tile_of
from tokenglass.engine.worker.input_check import PER_LAYER_TABLE, InputCheck, fingerprint, norm
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.vision import ImageRows

LaterBatches = Callable[[], list[Batch]]  # describes a call's micro-batches, when they are wanted

# Architectures whose graphs let llama.cpp copy out the first layer's input. Asking any other aborts the process.
_COPIES_INPUT = {"llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "granite", "lfm2", "gpt-oss"}
_COPIED_INPUT = "layer_input"  # the source of such a reading

# Some graphs rename the node, and some use one of those names for a later node too. The first that is there counts.
_INPUT_NODES = ("embd", "inp_scaled", "inp_embd", "model.embed_tokens", "model.input_embed", "embedding_output")
_PER_LAYER_NODE = "inp_per_layer_selected"
_LAYER_OUTPUT_PREFIX = "l_out-"

_NO_ROWS = -1.0  # in place of a norm: the last layer has only the rows that give logits, and there may be none
_SPATIAL_SECTIONS = 3  # of M-RoPE's positions: time, height and width


def resolve_level(header: Header, requested: str) -> str:
    """The level that --watch means for this model.

    "auto" reads every step where that is nearly free, and for a per-layer input, which is where stale input has been
    seen. Elsewhere it reads the start of a reply, where the shapes change.
    """
    if requested != "auto":
        return requested
    if header.architecture in _COPIES_INPUT or _has_per_layer_input(header):
        return "embeddings"
    return "start"


def needs_graph_reader(header: Header, level: str) -> bool:
    """Whether this level takes a callback for each node, and not just llama.cpp's copy of the input."""
    if level == "off":
        return False
    return level == "layers" or header.architecture not in _COPIES_INPUT or _has_per_layer_input(header)


def _has_per_layer_input(header: Header) -> bool:
    return any(tensor.name == PER_LAYER_TABLE for tensor in header.tensors)


class _Capture:
    """What was read during one call. Each list has an entry for each micro-batch."""

    def __init__(self) -> None:
        self.rows_by_node: dict[str, list[Floats]] = defaultdict(list)
        self.norms_by_layer: dict[str, list[float | None]] = defaultdict(list)
        self.copied_input: Floats | None = None  # of the whole call


class Watch:
    """Describes each micro-batch of the calls that a context makes between `begin` and `end`."""

    def __init__(self, context: Context, model: Model, level: str) -> None:
        self._context = context
        self._only_start = level == "start"
        self._steps_since_prefill = 0
        self._copies_input = level != "off" and not context.graph_reader
        self._capture = _Capture()
        self._input_check = InputCheck(model, read_tables=level != "off")
        if self._copies_input:
            context.copy_inputs()
        elif level != "off":
            nodes = [*_INPUT_NODES, _PER_LAYER_NODE]
            if level == "layers":
                nodes += [f"{_LAYER_OUTPUT_PREFIX}{layer}" for layer in range(model.layers)]
            context.subscribe(nodes, self._on_node)

    def begin(self, phase: Phase) -> None:
        """Get ready for a call."""
        self._capture = _Capture()
        if self._only_start:
            self._steps_since_prefill = 0 if phase == "prefill" else self._steps_since_prefill + 1
            self._context.pause_graph_reader(paused=self._steps_since_prefill > 1)

    def end(self, call: Batch, image: ImageRows | None = None) -> LaterBatches:
        """Take what was read during `call`. The function that this returns checks the readings, and can wait."""
        capture = self._capture
        if self._copies_input:
            capture.copied_input = self._context.copied_inputs(len(call.tokens))
        self._capture = _Capture()  # a call that nobody watches must not add to this one's
        return partial(self._micro_batches, call, image, capture)

    def _on_node(self, name: str, rows: Floats) -> None:
        if name.startswith(_LAYER_OUTPUT_PREFIX):
            self._capture.norms_by_layer[name].append(norm(rows) if rows.size else _NO_ROWS)
        else:
            self._capture.rows_by_node[name].append(rows)

    def _micro_batches(self, call: Batch, image: ImageRows | None, capture: _Capture) -> list[Batch]:
        """Cut a call into its micro-batches, each with its checked readings."""
        source = next((name for name in _INPUT_NODES if name in capture.rows_by_node), _COPIED_INPUT)
        sizes, inputs = self._split(len(call.tokens), capture.rows_by_node.get(source, []), capture.copied_input)
        per_layer_inputs = capture.rows_by_node.get(_PER_LAYER_NODE, [])

        batches = []
        first = 0
        for index, size in enumerate(sizes):
            span = slice(first, first + size)
            batch = Batch(call.request, call.phase, call.start + first, call.tokens[span], kv_used=call.kv_used)
            if image:
                batch.image = _describe_image_rows(image, call.tokens[0], span)
            if index < len(inputs):
                projected_rows = image.rows[span] if image else None
                reading = self._input_check.check("embeddings", source, inputs[index], batch, projected_rows)
                batch.readings.append(reading)
            if index < len(per_layer_inputs) and not image:  # an image has no tokens to look up there
                reading = self._input_check.check("per_layer", _PER_LAYER_NODE, per_layer_inputs[index], batch)
                batch.readings.append(reading)
            for norms in capture.norms_by_layer.values():
                if index < len(norms) and norms[index] != _NO_ROWS:
                    batch.layer_norms.append(norms[index])
            batches.append(batch)
            first += size
        return batches

    def _split(
        self, count: int, node_inputs: list[Floats], copied_input: Floats | None
    ) -> tuple[list[int], list[Floats]]:
        """The size and the input of each micro-batch in a call of `count` tokens.

        The graph's nodes give the sizes if they add up. Otherwise each micro-batch but the last is taken to be full.
        """
        node_sizes = [len(rows) for rows in node_inputs]
        if sum(node_sizes) == count:
            return node_sizes, node_inputs
        ubatch = self._context.ubatch
        starts = range(0, count, ubatch)
        sizes = [min(ubatch, count - start) for start in starts]
        if copied_input is None:
            return sizes, node_inputs
        return sizes, [copied_input[start : start + ubatch] for start in starts]


def _describe_image_rows(image: ImageRows, tile_id: int, span: slice) -> Projected:
    """The part of a call's rows that one micro-batch held."""
    rows = image.rows[span]
    positions = image.positions[:_SPATIAL_SECTIONS, span]
    non_finite = rows.size - int(np.isfinite(rows).sum())
    norm_range = None
    if not non_finite:
        norms = np.linalg.norm(rows.astype(np.float64), axis=1).round(4)
        norm_range = (float(norms.min()), float(norms.max()))
    image_key, tile_number = tile_of(tile_id)
    projected = Projected(
        image=image_key,
        tile=tile_number,
        positions=(int(positions.min()), int(positions.max())),
        norms=norm_range,
        non_finite=non_finite,
        fingerprint=fingerprint(rows.tobytes()),
    )
    if span.start == 0:  # the times are the whole call's
        projected.encode_ms = image.encode_ms
        projected.ms = image.decode_ms
    return projected
