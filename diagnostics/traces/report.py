"""A recorded reply, for a terminal and as a Markdown bug report."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePath

from rich.table import Table

from tokenglass.configs import SPECS, one_line
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.render import markdown as md
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine.events import Batch, Token
from tokenglass.engine.remote.bodies import ORIGIN, curl
from tokenglass.engine.system.machine import environment

TOKEN_HEADS = ("#", "id", "piece", "bytes", "UTF-8 buffer", "held", "emitted", "ms", "logprob", "entropy")
BATCH_HEADS = ("request", "phase", "positions", "tokens", "input", "read from", "shape", "norm", "fingerprint", "own")
TILE_HEADS = ("image", "tile", "rows", "positions", "row norms", "not finite", "fingerprint", "encode ms", "entered")
_VERDICTS = {True: "yes", False: "NO", None: "–"}
_REPORT_ROWS = 60
# The settings that hold the user's text, paths or hosts.
_PRIVATE = ["system", "stop", "model", "template", "url", "rpc", "lora", "override_kv", "chat_template_kwargs"]
_PRIVATE += ["tools", "tool_choice", "json_schema", "grammar", "mmproj", "model_draft", "model_folders"]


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


def facts(recording: Recording) -> dict[str, str]:
    """What a reader needs first. None of it is the conversation's text."""
    loaded, prompt, found = recording.loaded, recording.prompt, {}
    if loaded:
        names = loaded.title or loaded.name, loaded.architecture, loaded.quantisation, loaded.fingerprint
        found["model"] = ", ".join(filter(None, names))
        found["build"] = loaded.build or "unavailable"
    if loaded and loaded.offload:
        found["runtime"] = (
            f"context {loaded.context}, batch {loaded.batch}, micro-batch {loaded.ubatch}, threads {loaded.threads}, "
            f"flash attention {'on' if loaded.flash_attn else 'off'}, "
            f"{loaded.offload.layers} of {loaded.offload.total} layers offloaded"
        )
    if prompt:
        counts = f"{_shown(recording.prompt_tokens, 'd')} tokens, {_shown(recording.cached_tokens, 'd')} reused"
        found["prompt"] = (
            counts + f", {prompt.loaded} from disk" * bool(prompt.loaded) + (f" ({prompt.miss})" if prompt.miss else "")
        )
        for number, image in enumerate(prompt.images, 1):
            found[f"image {number}"] = "{}×{} · {}".format(*image.size, image)
        if prompt.projector:
            spent = f"{_shown(recording.image_ms, '.0f')} ms on images, {_shown(recording.encode_ms, '.0f')} encoding"
            found["projector"] = f"{PurePath(prompt.projector).name}, {prompt.projector_fingerprint}; {spent}"
        found["reply"] = (
            f"{_shown(recording.completion_tokens, 'd')} tokens, {recording.finish_reason or 'failed'}, "
            f"seed {_shown(prompt.seed, 'd')}, first token {_shown(recording.ttft_ms, '.0f')} ms, "
            f"{_shown(recording.tokens_per_second, '.1f')} tokens/s"
        )
        settings, by_origin = recording.request.settings, dict[str, list[str]]()
        for name, value in settings.values("Sampling").items():
            if (value != SPECS[name].default or settings.origin(name) == ORIGIN) and name not in _PRIVATE:
                shown = " ".join(value) if isinstance(value, tuple) else value
                by_origin.setdefault(settings.origin(name), []).append(f"{name} {shown}")
        found["sampling"] = "; ".join(f"{', '.join(v)} ({origin})" for origin, v in by_origin.items()) or "the defaults"
        found["probabilities"] = prompt.probabilities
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


def _verdict(recording: Recording, with_text: bool) -> Iterator[str]:
    """Its words can quote the conversation."""
    if found := recording.verdict:
        yield f"## Verdict: {md.text(found['verdict'].replace('_', ' '))}"
        yield from [md.text(f"{found['summary']} {found['advice']}")] * with_text
        yield md.text(f"Judged by {found['reference']}, which cannot see {found['blind_to']}.")
    if found and with_text:
        yield "\n".join(f"{number}. {md.text(step)}" for number, step in enumerate(found["steps"], 1))
        evidence = {key: value for key, value in found["evidence"].items() if key != "smallest_request"}
        yield from [md.code(json.dumps(evidence, indent=1, ensure_ascii=False), "json")] * bool(evidence)
        yield from ("## To reproduce", md.code(found["reproduce"], "sh"))
    elif with_text and recording.loaded and recording.prompt and (sent := recording.prompt.exchange):
        yield from ("## To reproduce", md.code(curl(recording.loaded.source.removesuffix("/v1"), sent), "sh"))


def markdown(recording: Recording, *, with_text: bool = True) -> str:
    """Without text, the report also has no token, fingerprint or finding message, since those give the text away."""
    settings = recording.request.settings.values()
    settings["model"] = PurePath(settings["model"] or "").name
    if not with_text:
        settings |= {name: "(left out)" for name in _PRIVATE if settings[name] not in (None, "", SPECS[name].default)}
    verdict, exchange = recording.verdict, recording.prompt and recording.prompt.exchange
    if exchange and exchange.tapped:  # the rest are the server's own
        settings = {
            name: value for name, value in settings.items() if recording.request.settings.origin(name) != "default"
        }
    where = verdict["environment"] if verdict else {"exported on": ", ".join(map(" ".join, environment().items()))}
    file = {"file": PurePath(recording.loaded.source).name} if recording.loaded and not recording.remote else {}
    overview = (
        {name: value for name, value in facts(recording).items() if with_text or name != "verdict"} | file | where
    )
    parts = [
        "# Tokenglass report",
        md.table(["", ""], overview.items()),
        *_verdict(recording, with_text),
        "## Findings",
    ]
    rows = [(f.kind, f"{f.start}-{f.end}", f.message if with_text else "", f.cause) for f in recording.findings]
    parts.append(md.table(["Kind", "Characters", "Seen", "Likely cause"], rows) if rows else "None.")
    first, batches = focus(recording, _REPORT_ROWS)
    if with_text and recording.prompt:
        sent = recording.prompt.text or "\n".join(f"{m.role}: {m.content}" for m in recording.request.messages)
        parts += ["## Prompt", md.code(sent), "## Reply", md.code(recording.text), "## Decode buffers"]
        tokens = islice(enumerate(recording.tokens), first, first + _REPORT_ROWS)
        count, unit = len(recording.tokens), "chunk" if recording.remote else "token"
        parts.append(f"{min(_REPORT_ROWS, count)} of {count} {unit}s, from {unit} {first}.")
        parts.append(md.table(TOKEN_HEADS, (token_row(index, token) for index, token in tokens)))
    if batches:
        keep = [at for at, head in enumerate(BATCH_HEADS) if with_text or head not in ("norm", "fingerprint")]
        lines = ([row[at] for at in keep] for batch in batches for row in batch_rows(batch))
        parts += ["## Embedding path", md.table([BATCH_HEADS[at] for at in keep], lines)]
    if with_text and (tiles := list(tile_rows(recording.batches))):
        parts += ["## Images", md.table(TILE_HEADS, tiles)]
    sourced = [(name, value, recording.request.settings.origin(name)) for name, value in settings.items()]
    parts += ["## Settings", md.table(["Setting", "Value", "From"], sourced)]
    return "\n\n".join(parts) + "\n"
