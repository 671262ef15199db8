"""The doctor's results, for a terminal and as Markdown."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from rich.table import Table
from rich.text import Text

from tokenglass.configs import Settings, one_line
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.render import markdown as md

_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}


def table(results: Iterable[Result]) -> Table:
    """The id column has a least width, so tables of one result each line up. A longer id stays whole."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=4, no_wrap=True)
    grid.add_column(min_width=26, no_wrap=True)
    grid.add_column(overflow="fold")
    for result in results:
        text = Text(one_line(result.summary), "dim" if result.status == "skip" else "")
        if result.advice and result.status in ("warn", "fail"):
            text.append(f"\n→ {one_line(result.advice)}", "italic")
        grid.add_row(Text(result.status, _STYLES[result.status]), Text(result.id), text)
    return grid


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['pass']} passed, {counts['warn']} warned, {counts['fail']} failed, {counts['skip']} skipped"


def bases(results: Sequence[Result]) -> list[str]:
    """A sentence for each reference that the verdicts rest on."""
    groups: dict[tuple[str, str | None], dict[str, None]] = {}
    for result in results:
        if result.reference:
            groups.setdefault((result.reference, result.blind_to), {})[result.id.partition(".")[0]] = None
    return [f"{', '.join(ids)}: judged by {name}, which cannot see {blind}." for (name, blind), ids in groups.items()]


def offer(source: str | None) -> str:
    return f"The file names its source. To compare with that, add --original {shlex.quote(source)}" if source else ""


def markdown(results: Sequence[Result], settings: Settings) -> str:
    subject = settings.url or PurePath(settings.model or "").name
    parts = [f"# Tokenglass doctor: {md.text(subject)}", f"{tally(results)}."]
    parts.append(md.table(["Check", "Status", "Summary"], [(each.id, each.status, each.summary) for each in results]))
    parts += map(md.text, bases(results))
    for result in results:
        if result.status in ("warn", "fail"):
            parts += [f"## {result.id}", md.text(f"{result.summary} {result.advice}")]
            parts.append(md.code(json.dumps(result.evidence, indent=2, ensure_ascii=False), "json"))
    if not settings.url:
        parts += ["## Settings", md.table(["Setting", "Value"], settings.values("Runtime", "Offload").items())]
    return "\n\n".join(parts) + "\n"
