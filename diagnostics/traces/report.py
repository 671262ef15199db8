"""A recorded reply's facts and tables, for a terminal and for a bug report."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import PurePath

from rich.table import Table

from tokenglass.configs import SPECS, Settings, one_line
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine.events import Batch, InputReading, Loaded, Offload, Prompt, Token

TOKEN_HEADS = ("#", "id", "piece", "bytes", "UTF-8 buffer", "held", "emitted", "ms", "logprob", "entropy")
BATCH_HEADS = ("request", "phase", "positions", "tokens", "input", "read from", "shape", "norm", "fingerprint", "own")
TILE_HEADS = ("image", "tile", "rows", "positions", "row norms", "not finite", "fingerprint", "encode ms", "entered")
_UNKNOWN = "–"
_MATCHES = {True: "yes", False: "NO", None: _UNKNOWN}
_DIGEST_SHOWN = 8  # hex digits
_NAME_WIDTH = 14  # characters before each value of a summary
_FIRST_BATCHES = 4  # which are shown whatever they hold


def _number(value: float | None, format_spec: str) -> str:
    return _UNKNOWN if value is None else format(value, format_spec)


def _spaced_hex(digits: str) -> str:
    return " ".join(re.findall("..?", digits))


def _quoted(text: str) -> str:
    return f'"{text}"' if text else ""


def token_row(index: int, token: Token) -> list[str]:
    """A token's cells, under TOKEN_HEADS."""
    return [
        str(index),
        _number(token.id, "d"),
        token.piece or "",
        _spaced_hex(token.raw),
        _spaced_hex(token.pending),
        _quoted(token.held),
        _quoted(token.text),
        f"{token.time:.0f}",
        _number(token.logprob, ".2f"),
        _number(token.entropy, ".2f"),
    ]


def batch_rows(batch: Batch) -> list[list[str]]:
    """A row under BATCH_HEADS for each input of a batch: four cells of what was submitted, then what the graph held."""
    last_position = batch.start + len(batch.tokens) - 1
    submitted = [
        str(batch.request),
        "image" if batch.image else batch.phase,
        f"{batch.start}-{last_position}",
        str(len(batch.tokens)),
    ]
    if not batch.readings:
        return [[*submitted, "not read", "", "", "", "", ""]]
    return [submitted + _reading_cells(reading) for reading in batch.readings]


def _reading_cells(reading: InputReading) -> list[str]:
    shape = "×".join(map(str, reading.shape))
    if reading.source == "layer_input":
        shape = f"({shape})"  # assumed, not read
    norm = "not finite" if reading.norm is None else f"{reading.norm:.2f}"
    return [reading.name, reading.source, shape, norm, reading.fingerprint, _MATCHES[reading.matches]]


def tile_rows(batches: Iterable[Batch]) -> Iterator[list[str]]:
    """A row under TILE_HEADS for each tile: what the projector made, and whether that is what entered the model."""
    for batch in batches:
        projected = batch.image
        if not projected:
            continue
        entered = batch.readings[0].matches if batch.readings else None
        yield [
            projected.image[:_DIGEST_SHOWN],
            str(projected.tile),
            str(len(batch.tokens)),
            "{}-{}".format(*projected.positions),
            "{:.1f}-{:.1f}".format(*projected.norms) if projected.norms else _UNKNOWN,
            str(projected.non_finite),
            projected.fingerprint,
            _number(projected.encode_ms, ".0f"),
            _MATCHES[entered],
        ]


def token_table(tokens: Iterable[Token], first: int = 0) -> Table:
    """The decode buffers at each of these tokens, which are numbered from `first`."""
    return grid(TOKEN_HEADS, (token_row(index, token) for index, token in enumerate(tokens, first)))


def batch_table(batches: Iterable[Batch]) -> Table:
    """The embedding path of these batches."""
    return grid(BATCH_HEADS, chain.from_iterable(map(batch_rows, batches)))


def figures(recording: Recording) -> dict[str, str]:
    """The facts that are made of numbers alone, by name."""
    loaded = recording.loaded
    prompt = recording.prompt
    lines = {}
    if loaded and loaded.offload:
        lines["runtime"] = _describe_runtime(loaded, loaded.offload)
    if prompt:
        lines["prompt"] = _describe_prompt(recording, prompt)
        for number, image in enumerate(prompt.images, 1):
            width, height = image.size
            lines[f"image {number}"] = f"{width}×{height} · {image}"
        lines["reply"] = _describe_reply(recording, prompt)
    return lines


def _describe_runtime(loaded: Loaded, offload: Offload) -> str:
    growth = f" of up to {loaded.context_limit}" if loaded.can_grow else ""
    flash_attention = "on" if loaded.flash_attn else "off"
    return (
        f"context {loaded.context}{growth}, batch {loaded.batch}, micro-batch {loaded.ubatch}, "
        f"threads {loaded.threads}, flash attention {flash_attention}, "
        f"{offload.layers} of {offload.total} layers offloaded"
    )


def _describe_prompt(recording: Recording, prompt: Prompt) -> str:
    counts = f"{_number(recording.prompt_tokens, 'd')} tokens, {_number(recording.cached_tokens, 'd')} reused"
    return f"{counts}, {prompt.loaded} from disk" if prompt.loaded else counts


def _describe_reply(recording: Recording, prompt: Prompt) -> str:
    return (
        f"{_number(recording.completion_tokens, 'd')} tokens, {recording.finish_reason or 'failed'}, "
        f"seed {_number(prompt.seed, 'd')}, first token {_number(recording.ttft_ms, '.0f')} ms, "
        f"{_number(recording.tokens_per_second, '.1f')} tokens/s"
    )


def facts(recording: Recording) -> dict[str, str]:
    """What a reader needs first, by name. The verdict and the error can quote the conversation."""
    loaded = recording.loaded
    prompt = recording.prompt
    lines = {}
    if loaded:
        names = (loaded.title or loaded.name, loaded.architecture, loaded.quantisation, loaded.fingerprint)
        lines["model"] = ", ".join(filter(None, names))
        lines["build"] = loaded.build or "unavailable"
    lines |= figures(recording)
    if prompt:
        if prompt.miss:
            lines["prompt"] += f" ({prompt.miss})"
        if prompt.projector:
            times = f"{_number(recording.image_ms, '.0f')} ms on images, {_number(recording.encode_ms, '.0f')} encoding"
            lines["projector"] = f"{PurePath(prompt.projector).name}, {prompt.projector_fingerprint}; {times}"
        lines["sampling"] = _describe_sampling(recording.request.settings)
        lines["probabilities"] = prompt.probabilities
    if recording.unchecked:
        lines["not checked"] = " ".join(recording.unchecked)
    if recording.verdict:
        lines["verdict"] = f"{recording.verdict['verdict']}: {recording.verdict['summary']}"
    if recording.error:
        lines["error"] = recording.error
    return lines


def _describe_sampling(settings: Settings) -> str:
    """The sampling settings that a client sent or that differ from their defaults, grouped by origin."""
    by_origin: dict[str, list[str]] = {}
    for name, value in settings.values("Sampling").items():
        was_chosen = value != SPECS[name].default or settings.comes_from(name, Origin.REQUEST)
        if was_chosen and name != "stop":
            spelling = " ".join(value) if isinstance(value, tuple) else value
            by_origin.setdefault(settings.origin(name), []).append(f"{name} {spelling}")
    groups = [f"{', '.join(values)} ({origin})" for origin, values in by_origin.items()]
    return "; ".join(groups) or "the defaults"


def summary(recording: Recording) -> str:
    """The facts, one to a line, for a terminal."""
    return "\n".join(f"{name:<{_NAME_WIDTH}}{one_line(value)}" for name, value in facts(recording).items())


def focus(recording: Recording, count: int) -> tuple[int, list[Batch]]:
    """What to show when there is room for only `count` rows: the index of the first token, and the batches.

    The tokens start shortly before the first finding. The batches are the first few, the prefills, and the faulty.
    """
    findings = recording.findings
    first_faulty_token = recording.token_at(findings[0].start) if findings else 0
    latest_start = len(recording.tokens) - count
    first_token = max(0, min(first_faulty_token - count // 3, latest_start))
    batches = []
    for index, batch in enumerate(recording.batches):
        is_faulty = any(reading.fault for reading in batch.readings)
        if index < _FIRST_BATCHES or batch.phase == "prefill" or is_faulty:
            batches.append(batch)
    return first_token, batches[:count]
