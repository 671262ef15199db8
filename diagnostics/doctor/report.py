"""The doctor's results, for a terminal and as Markdown."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath

from rich.table import Table
from rich.text import Text

from tokenglass.configs import InputError, Settings, one_line, shell, size
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.table import group_of
from tokenglass.diagnostics.render import markdown as md
from tokenglass.engine import Backend
from tokenglass.engine.system.machine import environment
from tokenglass.engine.worker.handles import jobs

_STATUS_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_PROBLEMS = ("warn", "fail")
_STATUS_WIDTH = 4
_MOST_COMMAND_CHARACTERS = 20_000  # in a terminal; a request with an image would fill many screens
_LEAST_ID_WIDTH = 26  # so that tables of one result each line up; a longer id stays whole


def table(results: Iterable[Result]) -> Table:
    """A row for each result: its status, its id and its summary, with the advice below if it warned or failed."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=_STATUS_WIDTH, no_wrap=True)
    grid.add_column(min_width=_LEAST_ID_WIDTH, no_wrap=True)
    grid.add_column(overflow="fold")
    for result in results:
        status = Text(result.status, style=_STATUS_STYLES[result.status])
        details = Text(one_line(result.summary), style="dim" if result.status == "skip" else "")
        if result.advice and result.status in _PROBLEMS:
            details.append(f"\n→ {one_line(result.advice)}", style="italic")
        grid.add_row(status, Text(result.id), details)
    return grid


def tally(results: Sequence[Result]) -> str:
    """How many results have each status, in words."""
    counts = Counter(result.status for result in results)
    return f"{counts['pass']} passed, {counts['warn']} warned, {counts['fail']} failed, {counts['skip']} skipped"


def describe_references(results: Sequence[Result]) -> list[str]:
    """A sentence for each reference that the verdicts rest on: which groups it judged, and what it cannot see."""
    groups_by_basis: dict[tuple[str, str | None], list[str]] = {}
    for result in results:
        if not result.reference:
            continue
        groups = groups_by_basis.setdefault((result.reference, result.blind_to), [])
        group = group_of(result.id)
        if group not in groups:
            groups.append(group)
    return [
        f"{', '.join(groups)}: judged by {reference}, which cannot see {blind_to}."
        for (reference, blind_to), groups in groups_by_basis.items()
    ]


def command_lines(result: Result) -> str:
    """The commands that reproduce a failure, for a terminal. They are to be printed without wrapping."""
    if not result.reproduce:
        return ""
    if len(result.reproduce) > _MOST_COMMAND_CHARACTERS:
        return f"# The requests that show this take {size(len(result.reproduce))}. --report and --json have them."
    return result.reproduce


def describe_subject(backend: Backend, settings: Settings) -> dict[str, object]:
    """What a report must say of the model and the build that were examined. What is not known is left out."""
    facts: dict[str, object] = {}
    if backend.remote:
        loaded = backend.load(settings=settings)
        facts["model"] = loaded.name
        facts["architecture"] = loaded.architecture
        facts["quantisation"] = loaded.quantisation
        facts["build"] = loaded.build or "the server does not tell"
        facts["context"] = loaded.context
        facts["tokenglass"] = environment()["tokenglass"]
    else:
        facts["model"] = PurePath(settings.model or "").name
        with suppress(InputError, OSError):  # file.structure reports it
            header = backend.call(jobs.header, settings)
            facts["file"] = header.path.name
            facts["architecture"] = header.architecture
            facts["quantisation"] = header.quantisation
            facts["fingerprint"] = header.fingerprint
        facts["build"] = backend.call(jobs.build)
        facts |= environment()
    return {name: value for name, value in facts.items() if value}


def suggest_original(source: str | None) -> str:
    """A sentence that suggests comparing a file with the checkpoint that it names. It is empty if there is none."""
    if not source:
        return ""
    return f"The file names its source. To compare with that, add --original {shell.quote(source)}"


def markdown(results: Sequence[Result], settings: Settings, subject: Mapping[str, object]) -> str:
    """The whole report: every result, the evidence of each problem, and the settings of a local model.

    `subject` is what `describe_subject` gives.
    """
    title = settings.url or PurePath(settings.model or "").name
    rows = [(result.id, result.status, result.summary) for result in results]
    blocks = [
        f"# Tokenglass doctor: {md.text(title)}",
        md.table(["", ""], subject.items()),
        f"{tally(results)}.",
        md.table(["Check", "Status", "Summary"], rows),
    ]
    blocks += [md.text(sentence) for sentence in describe_references(results)]
    for result in results:
        if result.status in _PROBLEMS:
            evidence = json.dumps(result.evidence, indent=2, ensure_ascii=False)
            blocks.append(f"## {result.id}")
            blocks.append(md.text(f"{result.summary} {result.advice}"))
            blocks.append(md.code(evidence, "json"))
        if result.reproduce:
            blocks.append("To reproduce:")
            blocks.append(md.code(result.reproduce, "sh"))
    if not settings.url:
        blocks.append("## Settings")
        blocks.append(md.table(["Setting", "Value"], settings.values("Runtime", "Offload").items()))
    return "\n\n".join(blocks) + "\n"
