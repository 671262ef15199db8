"""The embedding path: what really entered the model, checked against the tokens that were submitted."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.events import Batch, Phase, Projected, Reading
from tokenglass.engine.models.gguf.header import Header, Tensor
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.graph import Floats, Table
from tokenglass.engine.tiles import tile_of
from tokenglass.engine.worker.model import Model

# Architectures whose graphs let llama.cpp copy out the first layer's input. Asking any other aborts the process.
_COPIES_INPUT = {"llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "granite", "lfm2", "gpt-oss"}
# Some graphs rename the node, and some use one of those names for a later node too. The first that is there counts.
_INPUT_NODES = ("embd", "inp_scaled", "inp_embd", "model.embed_tokens", "model.input_embed", "embedding_output")
_PER_LAYER_NODE = "inp_per_layer_selected"
_TABLES = {"embeddings": "token_embd.weight", "per_layer": "per_layer_token_embd.weight"}
_SAME_DIRECTION = 0.999  # a cosine, since some models scale the row


def _has_per_layer(header: Header) -> bool:
    return any(tensor.name == _TABLES["per_layer"] for tensor in header.tensors)


def _is_free(header: Header) -> bool:
    return header.architecture in _COPIES_INPUT and not _has_per_layer(header)


def level(header: Header, asked: str) -> str:
    """auto reads every step where that is nearly free, and for a per-layer input, which is where stale input has been
    seen. Elsewhere it reads the `start` of a reply: the prefill and the step after it, where the shapes change."""
    if asked != "auto":
        return asked
    return "embeddings" if header.architecture in _COPIES_INPUT or _has_per_layer(header) else "start"


def needs_tap(header: Header, level: str) -> bool:
    return level == "layers" or (level != "off" and not _is_free(header))


def _table(tensor: Tensor) -> Table:
    return Table(tensor.file, tensor.offset, tensor.nbytes, tensor.shape, tensor.type)


def _adaptations(model: Model) -> Iterator[tuple[Table, Floats]]:
    """For each LoRA of the embedding table: its row for a token, times this matrix, is added to the token's own."""
    for header, scale in model.adapters:
        tensors = {tensor.name: tensor for tensor in header.tensors}
        if (name := f"{_TABLES['embeddings']}.lora_") + "a" in tensors:
            a, b = _table(tensors[name + "a"]), _table(tensors[name + "b"])
            alpha = header.metadata.get("adapter.lora.alpha") or b.width
            yield a, b.rows(range(b.count)).T * np.float32(scale * alpha / b.width)


def _norm(values: Floats) -> float | None:
    flat = values.reshape(-1)
    norm = math.sqrt(flat @ flat)
    return round(norm, 4) if math.isfinite(norm) else None


class Fed(NamedTuple):
    """Rows of an image that one call has submitted."""

    start: int
    rows: Floats
    positions: NDArray[np.int32]
    encode_ms: float | None
    ms: float

    def part(self, token: int, at: int, size: int) -> Projected:
        rows, places = self.rows[at : at + size], self.positions[:3, at : at + size]
        bad = rows.size - int(np.isfinite(rows).sum())
        lengths = None if bad else np.linalg.norm(rows.astype(np.float64), axis=1).round(4)
        norms = None if lengths is None else (float(lengths.min()), float(lengths.max()))
        found = Projected(*tile_of(token), (int(places.min()), int(places.max())), norms, bad, _hash(rows.tobytes()))
        found.encode_ms, found.ms = (None, 0.0) if at else (self.encode_ms, self.ms)
        return found


def _hash(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


class Watch:
    """Describes each micro-batch of the calls that a context makes between `begin` and `end`."""

    def __init__(self, context: Context, model: Model, level: str) -> None:
        header, self._ends, self._steps = model.header, level == "start", 0
        self.context, self._copies = context, level != "off" and not context.tap
        tensors = {tensor.name: tensor for tensor in header.tensors if level != "off"}
        rotated = any("hadamard" in key for key in header.metadata)  # such a table is not what enters the graph
        found = {name: tensors[key] for name, key in _TABLES.items() if key in tensors}
        tables = {name: _table(tensor) for name, tensor in found.items()}
        self._tables = {name: table for name, table in tables.items() if table.readable and not rotated}
        self._adaptations = list(_adaptations(model))
        self._last: dict[str, bytes] = {}
        self._forget()
        if self._copies:
            context.copy_inputs()
        elif level != "off":
            layers = [f"l_out-{layer}" for layer in range(context.model.layers) if level == "layers"]
            context.subscribe([*_INPUT_NODES, _PER_LAYER_NODE, *layers], self._read)

    def begin(self, phase: Phase) -> None:
        self._forget()
        if self._ends:
            self._steps = 0 if phase == "prefill" else self._steps + 1
            self.context.pause_tap(self._steps > 1)

    def _forget(self) -> None:
        self._nodes: dict[str, list[Floats]] = defaultdict(list)
        self._norms: dict[int, list[float | None]] = defaultdict(list)

    def _read(self, name: str, values: Floats) -> None:
        if name.startswith("l_out-"):  # the last layer has only the rows that give logits
            self._norms[int(name[6:])].append(_norm(values) if values.size else -1)
        else:
            self._nodes[name].append(values)

    def end(self, call: Batch, fed: Fed | None = None) -> Callable[[], list[Batch]]:
        """Take what the graph held now. What this returns checks the readings, and can wait."""
        copied = self.context.copied_inputs(len(call.tokens)) if self._copies else None
        describe = partial(self._describe, call, fed, copied, self._nodes, self._norms)
        self._forget()  # a call that nobody watches must not add to these
        return describe

    def _describe(
        self,
        call: Batch,
        fed: Fed | None,
        copied: Floats | None,
        nodes: dict[str, list[Floats]],
        layers: dict[int, list[float | None]],
    ) -> list[Batch]:
        count, step = len(call.tokens), self.context.ubatch
        sizes = [min(step, count - at) for at in range(0, count, step)]
        source = next((name for name in _INPUT_NODES if name in nodes), "layer_input")
        inputs = nodes.get(source, [])
        if sum(map(len, inputs)) == count:
            sizes = [len(rows) for rows in inputs]
        elif copied is not None:
            inputs = [copied[at : at + step] for at in range(0, count, step)]
        per_layer = nodes.get(_PER_LAYER_NODE, [])

        batches, at = [], 0
        for index, size in enumerate(sizes):
            batch = Batch(call.request, call.phase, call.start + at, call.tokens[at : at + size], kv_used=call.kv_used)
            batch.image = fed and fed.part(call.tokens[0], at, size)
            if index < len(inputs):
                made = fed.rows[at : at + size] if fed else None
                batch.readings.append(self._check("embeddings", source, inputs[index], batch, made))
            if index < len(per_layer) and not fed:  # an image has no tokens to look up there
                batch.readings.append(self._check("per_layer", _PER_LAYER_NODE, per_layer[index], batch))
            for norms in layers.values():
                batch.layer_norms += [norm for norm in norms[index : index + 1] if norm != -1]
            batches.append(batch)
            at += size
        return batches

    def _own(self, name: str, table: Table, tokens: list[int]) -> Floats:
        rows = table.rows(tokens)
        for first, second in self._adaptations if name == "embeddings" else ():
            rows = rows + first.rows(tokens) @ second
        return rows

    def _check(
        self,
        name: Literal["embeddings", "per_layer"],
        source: str,
        rows: Floats,
        batch: Batch,
        made: Floats | None = None,
    ) -> Reading:
        """Against the table's rows for the tokens, or against what the projector `made`."""
        table = self._tables.get(name)
        if name == "per_layer" and table and rows.size % table.width == 0:
            rows = rows.reshape(-1, table.width)  # Gemma 3n has a row per token and layer
        data = rows.tobytes()
        reading = Reading(name, source, list(rows.shape), _norm(rows), _hash(data), None)
        if made is not None and made.shape[1] >= rows.shape[1]:  # any rest is for deeper layers
            own, whose = made[:, : rows.shape[1]], "what the projector made"
        elif made is None and table and table.width == rows.shape[1]:
            own, whose = self._own(name, table, batch.tokens), "the submitted tokens' own"
        else:
            return reading
        if reading.norm is None:
            return reading
        if len(rows) != len(batch.tokens):
            reading.fault = f"it has length {len(rows)} for {len(batch.tokens)} submitted tokens"
        elif own.tobytes() != data:  # equal, unless the model scales them
            agreement, wanted, got = np.vecdot(rows, own), np.vecdot(own, own), np.vecdot(rows, rows)
            wrong = (wanted > 1e-20) & (agreement <= _SAME_DIRECTION * np.sqrt(wanted * got))
            if wrong.any():
                first = int(wrong.argmax())
                reading.fault = (
                    f"{wrong.sum()} of {len(rows)} rows are not {whose}, the first at position {batch.start + first}"
                )
                if rows[first].tobytes() == self._last.get(name):
                    reading.fault += ", which repeats the last row of the call before"
        reading.matches = reading.fault is None
        self._last[name] = data[-4 * rows.shape[1] :]
        return reading
