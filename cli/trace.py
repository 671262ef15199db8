"""`tokenglass trace`."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.options import LOCAL, Flags, Json, NoText, TraceName, with_settings
from tokenglass.cli.output import Status, print_json, say, show
from tokenglass.configs import InputError, one_line, size, visible, write_text
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.detectors.findings import KINDS
from tokenglass.diagnostics.render.charts import grid
from tokenglass.diagnostics.traces import bug_report, codec, deleting
from tokenglass.diagnostics.traces import embedding as embedding_trace
from tokenglass.diagnostics.traces import report as trace_report
from tokenglass.diagnostics.traces.folder import outline
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.engine import Engine

app = typer.Typer(no_args_is_help=True)
_ROWS = 40


def _entry(path: Path) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": path.stem, "path": str(path), "bytes": path.stat().st_size, "findings": []}
    entry |= {"model": None, "verdict": None}
    try:
        if (kind := traces.kind(path)) == "embedding":
            return entry | {"kind": kind, "finish_reason": None, "prompt": ""}
        recording = traces.load(path)
    except InputError as error:
        return entry | {"kind": "damaged", "finish_reason": None, "prompt": str(error)}
    asked = recording.request.messages[-1].content[:200] if recording.request.messages else ""
    entry |= {"kind": kind, "finish_reason": recording.finish_reason or "failed", "prompt": asked}
    entry |= {"model": recording.loaded and recording.loaded.label, "verdict": (recording.verdict or {}).get("verdict")}
    return entry | {"findings": [finding.kind for finding in recording.findings]}


def _has(kinds: Collection[str], wanted: str | None) -> bool:
    return not wanted or wanted in kinds or (wanted == "any" and bool(kinds))


def _matching(stored: list[Path], words: list[str], finding: str | None) -> Iterator[dict[str, Any]]:
    """Only a trace whose outline matches is read whole. One that was cut short has no findings on record."""
    for path in stored:
        brief = outline(path)
        if not all(word in brief.model.casefold() for word in words):
            continue
        if brief.ended and not _has(brief.findings, finding):
            continue
        entry = _entry(path)
        if _has(entry["findings"], finding):
            yield entry


@app.command("list")
def list_(
    limit: Annotated[int, typer.Option("-n", min=1, help="How many.")] = 20,
    model: Annotated[str, typer.Option("-m", "--model", help="Only those whose model has this in its name.")] = "",
    finding: Annotated[str | None, typer.Option(help="Only those with a finding of this kind, or with `any`.")] = None,
    as_json: Json = False,
) -> None:
    """List the newest traces."""
    if finding not in (None, "any", *KINDS):
        raise InputError(f"--finding is any or one of {', '.join(KINDS)}, not {finding!r:.40}")
    stored = traces.stored()
    words = re.split(r"[-:\s]+", Path(model.casefold()).name.removesuffix(".gguf"))  # so that any -m is found
    entries = list(islice(_matching(stored, words, finding), limit))
    if as_json:
        return print_json(entries)
    rows = [
        (
            e["id"],
            size(e["bytes"]),
            one_line(e["model"] or "", 32),
            e["finish_reason"] or e["kind"],
            " ".join(dict.fromkeys(e["findings"])),
            e["verdict"] or "",
            one_line(e["prompt"], 30),
        )
        for e in entries
    ]
    show(grid(["trace", "size", "model", "end", "findings", "verdict", "prompt"], rows))
    say(f"{len(entries)} of {len(stored)} traces")


@app.command("show")
def show_(
    trace: TraceName = None,
    everything: Annotated[bool, typer.Option("--all", help="Every token and micro-batch.")] = False,
    as_json: Json = False,
) -> None:
    """Show a reply with its findings, decode buffers and embedding path."""
    path = traces.find(trace, ("reply", "embedding"))
    if traces.kind(path) == "embedding":
        described = embedding_trace.describe(path)
        return print_json({"kind": "embedding", "text": described}) if as_json else print(described)
    recording = traces.load(path)
    if as_json:
        start = {"settings": recording.request.settings.values(), "loaded": recording.loaded}
        events = {"prompt": recording.prompt, "decode": recording.tokens, "batches": recording.batches}
        return print_json(recording.report() | start | events, codec.fields)
    print(trace_report.summary(recording), visible(recording.text), sep="\n\n")
    for finding in recording.findings:
        print(one_line(f"{finding.kind} at {finding.start}-{finding.end}: {finding.message} {finding.cause}"))
    first, batches = (0, recording.batches) if everything else trace_report.focus(recording, _ROWS)
    tokens = recording.tokens if everything else recording.tokens[first : first + _ROWS]
    show(f"\nDecode buffers ({len(tokens)} of {len(recording.tokens)})", trace_report.token_table(tokens, first))
    if batches:
        show(f"\nEmbedding path ({len(batches)} of {len(recording.batches)})", trace_report.batch_table(batches))
    if tiles := list(trace_report.tile_rows(recording.batches)):
        show("\nImages", grid(trace_report.TILE_HEADS, tiles))


@app.command()
def export(
    trace: TraceName = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Write here instead of stdout.")] = None,
    no_text: NoText = False,
) -> None:
    """Write a Markdown bug report, with the whole conversation."""
    recording = traces.load(traces.find(trace))
    report = bug_report.without_text(recording) if no_text else bug_report.whole(recording)
    if output:
        write_text(output, report)
    else:
        print(report, end="")


@app.command()
def delete(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="TRACE...", help="Each one's path, a part of its name, or `last`.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every trace.")] = False,
) -> None:
    """Delete traces, and the images that only they need."""
    if bool(names) == everything:
        raise InputError("either name the traces to delete, or give --all")
    wanted = traces.stored() if everything else [_exactly_one(name) for name in names or ()]
    count = deleting.delete(set(wanted))
    say(f"Deleted {count} trace{'' if count == 1 else 's'}.")


def _exactly_one(name: str) -> Path:
    """Other commands take the newest that matches, which is too loose for deleting."""
    if name == "last":
        return traces.find(name, ("reply", "embedding"))
    matches = [path for path in traces.stored() if name in path.name or Path(name).resolve() == path.resolve()]
    if not name or len(matches) != 1:
        problem = f"matches {len(matches)} traces" if matches else "is not a stored trace"
        raise InputError(f"{name!r} {problem}; see `tokenglass trace list`")
    return matches[0]


@app.command("replay")
@with_settings(*LOCAL)
def replay_(flags: Flags, trace: TraceName = None, as_json: Json = False) -> None:
    """Run a reply again and report the first token that differs. Flags change the recorded settings."""
    recording = traces.load(traces.find(trace))
    flags.uses(*LOCAL, "Sampling", "watch", "reasoning_budget", but=("max_tokens", "stop_loops", "resume_limit_mb"))
    with Engine() as engine, Status() as status:
        result = replay(engine, recording, flags.given(), status)
    at = result.first_difference
    if as_json:
        print_json(result)
    elif at is None:
        print(f"All {len(result.recorded)} tokens are the same.")
    else:
        print(f"Token {at} differs: {result.recorded[at]} then, {result.replayed[at : at + 1] or 'none'} now.")
        print(f"then: {one_line(recording.text, 300)}\nnow:  {one_line(result.text, 300)}")
    if result.changed:
        say(f"note: changed since the recording: {', '.join(result.changed)}")
