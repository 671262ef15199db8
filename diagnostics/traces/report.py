"""A recorded reply's facts and tables, for a terminal and for a bug report."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from rich.table import Table

from tokenglass.configs import SPECS, Settings, one_line
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine.events import Batch, Token

TOKEN_HEADS = ("#", "id", "piece", "bytes", "UTF-8 buffer", "held", "emitted", "ms", "logprob", "entropy")
BATCH_HEADS = ("request", "phase", "positions", "tokens", "input", "read from", "shape", "norm", "fingerprint", "own")
TILE_HEADS = ("image", "tile", "rows", "positions", "row norms", "not finite", "fingerprint", "encode ms", "entered")
_VERDICTS = {True: "yes", False: "NO", None: "–"}


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def token_row(index: int, token: Token) -> list[str]:
    spaced = [" ".join(re.findall("..?", data)) for data in (token.raw, token.pending)]
    texts = [f'"{text}"' if text else "" for text in (token.held, token.text)]
    figures = [f"{token.time:.0f}", _shown(token.logprob, ".2f"), _shown(token.entropy, ".2f")]
    return [str(index), _shown(token.id, "d"), token.piece or "", *spaced, *texts, *figures]


def batch_rows(batch: Batch) -> list[list[str]]:
    """The first four columns are what was submitted; the others are what the graph held."""
    last = batch.start + len(batch.tokens) - 1
    submitted = [
        str(batch.request),
        "image" if batch.image else batch.phase,
        f"{batch.start}-{last}",
        str(len(batch.tokens)),
    ]
    rows = []
    for reading in batch.readings:
        shape = "×".join(map(str, reading.shape))
        shape = f"({shape})" if reading.source == "layer_input" else shape  # assumed, not read
        verdict = _VERDICTS[reading.matches]
        norm = "not finite" if reading.norm is None else f"{reading.norm:.2f}"
        rows.append([*submitted, reading.name, reading.source, shape, norm, reading.fingerprint, verdict])
    return rows or [[*submitted, "not read", *[""] * 5]]


def tile_rows(batches: Iterable[Batch]) -> Iterator[list[str]]:
    """What the projector made, and whether that is what entered the model."""
    for batch in batches:
        if made := batch.image:
            norms = "{:.1f}-{:.1f}".format(*made.norms) if made.norms else "–"
            entered = _VERDICTS[batch.readings[0].matches if batch.readings else None]
            place = [made.image[:8], str(made.tile), str(len(batch.tokens)), "{}-{}".format(*made.positions)]
            yield [*place, norms, str(made.non_finite), made.fingerprint, _shown(made.encode_ms, ".0f"), entered]


def token_table(tokens: Iterable[Token], first: int = 0) -> Table:
    return grid(TOKEN_HEADS, (token_row(index, token) for index, token in enumerate(tokens, first)))


def batch_table(batches: Iterable[Batch]) -> Table:
    return grid(BATCH_HEADS, (row for batch in batches for row in batch_rows(batch)))


def _sampling(settings: Settings) -> str:
    by_origin: dict[str, list[str]] = {}
    for name, value in settings.values("Sampling").items():
        if (value != SPECS[name].default or settings.comes_from(name, Origin.REQUEST)) and name != "stop":
            shown = " ".join(value) if isinstance(value, tuple) else value
            by_origin.setdefault(settings.origin(name), []).append(f"{name} {shown}")
    return "; ".join(f"{', '.join(values)} ({origin})" for origin, values in by_origin.items()) or "the defaults"


def figures(recording: Recording) -> dict[str, str]:
    """The facts that are made of numbers alone."""
    loaded, prompt, found = recording.loaded, recording.prompt, {}
    if loaded and loaded.offload:
        growth = f" of up to {loaded.context_limit}" if loaded.can_grow else ""
        found["runtime"] = (
            f"context {loaded.context}{growth}, batch {loaded.batch}, micro-batch {loaded.ubatch}, "
            f"threads {loaded.threads}, flash attention {'on' if loaded.flash_attn else 'off'}, "
            f"{loaded.offload.layers} of {loaded.offload.total} layers offloaded"
        )
    if prompt:
        counts = f"{_shown(recording.prompt_tokens, 'd')} tokens, {_shown(recording.cached_tokens, 'd')} reused"
        found["prompt"] = f"{counts}, {prompt.loaded} from disk" if prompt.loaded else counts
        for number, image in enumerate(prompt.images, 1):
            found[f"image {number}"] = "{}×{} · {}".format(*image.size, image)
        found["reply"] = (
            f"{_shown(recording.completion_tokens, 'd')} tokens, {recording.finish_reason or 'failed'}, "
            f"seed {_shown(prompt.seed, 'd')}, first token {_shown(recording.ttft_ms, '.0f')} ms, "
            f"{_shown(recording.tokens_per_second, '.1f')} tokens/s"
        )
    return found


def facts(recording: Recording) -> dict[str, str]:
    """What a reader needs first. The verdict and the error can quote the conversation."""
    loaded, prompt, found = recording.loaded, recording.prompt, {}
    if loaded:
        names = loaded.title or loaded.name, loaded.architecture, loaded.quantisation, loaded.fingerprint
        found["model"] = ", ".join(filter(None, names))
        found["build"] = loaded.build or "unavailable"
    found |= figures(recording)
    if prompt:
        if prompt.miss:
            found["prompt"] += f" ({prompt.miss})"
        if prompt.projector:
            spent = f"{_shown(recording.image_ms, '.0f')} ms on images, {_shown(recording.encode_ms, '.0f')} encoding"
            found["projector"] = f"{PurePath(prompt.projector).name}, {prompt.projector_fingerprint}; {spent}"
        found["sampling"] = _sampling(recording.request.settings)
        found["probabilities"] = prompt.probabilities
    if recording.unchecked:
        found["not checked"] = " ".join(recording.unchecked)
    if recording.verdict:
        found["verdict"] = "{verdict}: {summary}".format(**recording.verdict)
    return found | ({"error": recording.error} if recording.error else {})


def summary(recording: Recording) -> str:
    return "\n".join(f"{name:<14}{one_line(value)}" for name, value in facts(recording).items())


def focus(recording: Recording, count: int) -> tuple[int, list[Batch]]:
    """The first of `count` tokens worth showing, shortly before the first finding; and the batches worth showing."""
    first = recording.token_at(recording.findings[0].start) if recording.findings else 0
    batches = enumerate(recording.batches)
    odd = [b for n, b in batches if n < 4 or b.phase == "prefill" or any(r.fault for r in b.readings)]
    return max(0, min(first - count // 3, len(recording.tokens) - count)), odd[:count]
