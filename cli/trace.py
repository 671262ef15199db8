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
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.render.charts import grid
from tokenglass.diagnostics.traces import bug_report, codec, deletion
from tokenglass.diagnostics.traces import embedding as embedding_trace
from tokenglass.diagnostics.traces import report as trace_report
from tokenglass.diagnostics.traces.folder import outline
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.engine import Engine

app = typer.Typer(no_args_is_help=True)
_ROWS_SHOWN = 40
_PROMPT_EXCERPT = 200
_EITHER_KIND = ("reply", "embedding")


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
    entries = list(islice(_matching(stored, _model_words(model), finding), limit))
    if as_json:
        print_json(entries)
        return
    show(grid(["trace", "size", "model", "end", "findings", "verdict", "prompt"], [_row(entry) for entry in entries]))
    say(f"{len(entries)} of {len(stored)} traces")


def _model_words(model: str) -> list[str]:
    """The words in a model's name, so that a path or a repository finds the traces that it made."""
    name = Path(model.casefold()).name.removesuffix(".gguf")
    return re.split(r"[-:\s]+", name)


def _matching(stored: list[Path], model_words: list[str], finding: str | None) -> Iterator[dict[str, Any]]:
    """The entries of the traces that pass both filters. Only a trace whose outline passes is read whole."""
    for path in stored:
        brief = outline(path)
        if not all(word in brief.model.casefold() for word in model_words):
            continue
        if brief.ended and not _has_finding(brief.findings, finding):  # one that was cut short lists none
            continue
        entry = _entry(path)
        if _has_finding(entry["findings"], finding):
            yield entry


def _has_finding(kinds: Collection[str], wanted: str | None) -> bool:
    if wanted == "any":
        return bool(kinds)
    return not wanted or wanted in kinds


def _entry(path: Path) -> dict[str, Any]:
    """What the list tells of one trace. A damaged one has its error in place of the prompt."""
    entry: dict[str, Any] = {
        "id": path.stem,
        "path": str(path),
        "bytes": path.stat().st_size,
        "findings": [],
        "model": None,
        "verdict": None,
    }
    try:
        kind = traces.kind(path)
        if kind == "embedding":
            return entry | {"kind": kind, "finish_reason": None, "prompt": ""}
        recording = traces.load(path)
    except InputError as error:
        return entry | {"kind": "damaged", "finish_reason": None, "prompt": str(error)}
    messages = recording.request.messages
    return entry | {
        "kind": kind,
        "finish_reason": recording.finish_reason or "failed",
        "prompt": messages[-1].content[:_PROMPT_EXCERPT] if messages else "",
        "model": recording.loaded.label if recording.loaded else None,
        "verdict": recording.verdict.get("verdict") if recording.verdict else None,
        "findings": [finding.kind for finding in recording.findings],
    }


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    """A list entry as the cells of the table."""
    return (
        entry["id"],
        size(entry["bytes"]),
        one_line(entry["model"] or "", 32),
        entry["finish_reason"] or entry["kind"],
        " ".join(dict.fromkeys(entry["findings"])),
        entry["verdict"] or "",
        one_line(entry["prompt"], 30),
    )


@app.command("show")
def show_(
    trace: TraceName = None,
    everything: Annotated[bool, typer.Option("--all", help="Every token and micro-batch.")] = False,
    as_json: Json = False,
) -> None:
    """Show a reply with its findings, decode buffers and embedding path."""
    path = traces.find(trace, _EITHER_KIND)
    if traces.kind(path) == "embedding":
        description = embedding_trace.describe(path)
        if as_json:
            print_json({"kind": "embedding", "text": description})
        else:
            print(description)
    elif as_json:
        print_json(_reply_as_json(traces.load(path)), codec.fields)
    else:
        _show_reply(traces.load(path), everything)


def _reply_as_json(recording: Recording) -> dict[str, Any]:
    return recording.report() | {
        "settings": recording.request.settings.values(),
        "loaded": recording.loaded,
        "prompt": recording.prompt,
        "decode": recording.tokens,
        "batches": recording.batches,
    }


def _show_reply(recording: Recording, everything: bool) -> None:
    """Print a reply and its findings, then its tables: whole, or the rows that matter most."""
    print(trace_report.summary(recording), visible(recording.text), sep="\n\n")
    for finding in recording.findings:
        print(one_line(f"{finding.kind} at {finding.start}-{finding.end}: {finding.message} {finding.cause}"))
    if everything:
        first = 0
        tokens = recording.tokens
        batches = recording.batches
    else:
        first, batches = trace_report.focus(recording, _ROWS_SHOWN)
        tokens = recording.tokens[first : first + _ROWS_SHOWN]
    show(f"\nDecode buffers ({len(tokens)} of {len(recording.tokens)})", trace_report.token_table(tokens, first))
    if batches:
        show(f"\nEmbedding path ({len(batches)} of {len(recording.batches)})", trace_report.batch_table(batches))
    tiles = list(trace_report.tile_rows(recording.batches))
    if tiles:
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
    count = deletion.delete(set(wanted))
    say(f"Deleted {count} trace{'' if count == 1 else 's'}.")


def _exactly_one(name: str) -> Path:
    """Find the one trace that has this name. Other commands take the newest match, which is too loose for deleting."""
    if name == "last":
        return traces.find(name, _EITHER_KIND)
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
    flags.note_unused(
        *LOCAL, "Sampling", "watch", "reasoning_budget", but=("max_tokens", "stop_loops", "resume_limit_mb")
    )
    with Engine() as engine, Status() as status:
        result = replay(engine, recording, flags.given(), status)
    position = result.first_difference
    if as_json:
        print_json(result)
    elif position is None:
        print(f"All {len(result.recorded)} tokens are the same.")
    else:
        replayed = result.replayed[position : position + 1] or "none"
        print(f"Token {position} differs: {result.recorded[position]} then, {replayed} now.")
        print(f"then: {one_line(recording.text, 300)}\nnow:  {one_line(result.text, 300)}")
    if result.changed:
        say(f"note: changed since the recording: {', '.join(result.changed)}")
