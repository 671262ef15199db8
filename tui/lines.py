"""Styled lines of terminal cells. All text that enters one is made harmless here."""

import math
from collections.abc import Sequence
from functools import lru_cache

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from tokenglass.configs import one_line, visible
from tokenglass.engine.events import Progress
from tokenglass.tui.theme import Ink

Line = tuple[Segment, ...]  # hashable, so that what was drawn once is found again
Part = str | tuple[str, Style]
ABSENT = "–"
_CONSOLE = Console(markup=False, emoji=False, highlight=False, width=200, legacy_windows=False)


def line(*parts: Part) -> Line:
    return tuple(Segment(one_line(p)) if isinstance(p, str) else Segment(one_line(p[0]), p[1]) for p in parts)


def cells(row: Line) -> int:
    return sum(segment.cell_length for segment in row)


def fit(row: Line, width: int) -> Line:
    """Exactly `width` cells: padded, or cut with an ellipsis."""
    if (spare := width - cells(row)) >= 0:
        return (*row, Segment(" " * spare))
    return (*Segment.adjust_line_length(list(row), width - 1), Segment("…", row[-1].style)) if width > 0 else ()


def spread(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. The left one gives way."""
    return fit(left, width - cells(right) - 1) + line(" ") + right if right else fit(left, width)


def styled(row: Line, style: Style) -> Line:
    return tuple(Segment.apply_style(row, style))


@lru_cache(2048)
def wrap(width: int, *parts: Part) -> tuple[Line, ...]:
    """Break at words, and at newlines."""
    text = Text.assemble(*(visible(p) if isinstance(p, str) else (visible(p[0]), p[1]) for p in parts))
    rows = text.wrap(_CONSOLE, max(2, width), overflow="fold", tab_size=4)
    return tuple(tuple(segment for segment in row.render(_CONSOLE) if segment.text) for row in rows)


def hang(first: Line, rows: Sequence[Line]) -> list[Line]:
    """Rows indented behind a marker."""
    indent = line(" " * cells(first))
    return [(indent if index else first) + row for index, row in enumerate(rows or [()])]


def rendered(renderable: RenderableType, width: int) -> list[Line]:
    rows = _CONSOLE.render_lines(renderable, _CONSOLE.options.update_width(max(2, width)), pad=False)
    return [tuple(Segment(one_line(segment.text), segment.style) for segment in row) for row in rows]


def rule(title: str, width: int, ink: Ink, note: str = "") -> Line:
    left, right = line((f"{title} ", ink.title)), line((f" {note}" if note else "", ink.muted))
    return left + line(("─" * (width - cells(left) - cells(right)), ink.faint)) + right


def bar(width: int, ink: Ink, *shares: tuple[float, Style]) -> Line:
    """Shares of the whole, side by side. One that is not zero always shows."""
    parts: list[Part] = []
    for share, style in shares:
        left = width - sum(len(part[0]) for part in parts)
        parts.append(("━" * min(left, max(round(share * width), share > 0)), style))
    return line(*parts, ("─" * (width - sum(len(part[0]) for part in parts)), ink.faint))


def progress_line(progress: Progress, ink: Ink, left: str = "") -> Line:
    if not progress.total:
        return line((f"● {progress.label}…", ink.accent))
    share = min(1, progress.done / progress.total)
    return bar(20, ink, (share, ink.accent)) + line(
        (f" {share:4.0%} ", ink.muted), (progress.label, ink.accent), (f" · {left}" * bool(left), ink.muted)
    )


def sparkline(values: Sequence[float]) -> str:
    peak = max(values, default=0) or 1
    return "".join("▁▂▃▄▅▆▇█"[min(7, int(8 * value / peak))] for value in values)


def figure(value: float | None, form: str = "{:,}") -> str:
    return ABSENT if value is None else form.format(value)


def duration(ms: float | None) -> str:
    return ABSENT if ms is None else f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def hints(ink: Ink, width: int, *pairs: tuple[str, str]) -> Line:
    """Keys and what they do, as many as fit."""
    row: Line = ()
    for key, action in pairs:
        if cells(longer := row + line((key, ink.text), (f" {action}  ", ink.muted))) > width + 2:
            break
        row = longer
    return row


def probability(logprob: float | None) -> float | None:
    return None if logprob is None else math.exp(min(0, logprob))


def hex_bytes(digits: str) -> str:
    return " ".join(digits[at : at + 2] for at in range(0, min(len(digits), 96), 2)) + "…" * (len(digits) > 96)


def quoted(text: str) -> str:
    """A piece of text with its spaces in sight."""
    return text.replace(" ", "·")
