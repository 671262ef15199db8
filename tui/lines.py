"""Styled lines of terminal cells, from which nearly all of the screen is drawn.

All text that enters a line is made harmless here: control characters become symbols and cannot drive the terminal.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import zip_longest

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from tokenglass.configs import one_line, visible
from tokenglass.engine.events import Progress
from tokenglass.tui.theme import ColourScheme

Line = tuple[Segment, ...]  # hashable, so that what was drawn once is found again in a cache
Fragment = str | tuple[str, Style]  # what lines are made from: a text, with or without a style
KeyHint = tuple[str, str]  # a key, and what it does
BLANK: Line = ()

_CONSOLE = Console(markup=False, emoji=False, highlight=False, width=200, legacy_windows=False)
_MIN_WRAP_WIDTH = 2  # a wide character takes two cells
_PROGRESS_BAR_WIDTH = 20
_HINT_GAP = "  "


def line(*fragments: Fragment) -> Line:
    """The fragments on one line. A newline or a tab in them becomes a symbol."""
    segments = []
    for fragment in fragments:
        if isinstance(fragment, str):
            segments.append(Segment(one_line(fragment)))
        else:
            text, style = fragment
            segments.append(Segment(one_line(text), style))
    return tuple(segments)


@lru_cache(2048)
def wrap(width: int, *fragments: Fragment) -> tuple[Line, ...]:
    """The fragments as lines of at most `width` cells, broken between words and at newlines."""
    text = Text()
    for fragment in fragments:
        if isinstance(fragment, str):
            text.append(visible(fragment))
        else:
            content, style = fragment
            text.append(visible(content), style)
    rows = text.wrap(_CONSOLE, max(_MIN_WRAP_WIDTH, width), overflow="fold", tab_size=4)
    return tuple(tuple(without_empty_segments(row.render(_CONSOLE))) for row in rows)


def render_rich(renderable: RenderableType, width: int) -> list[Line]:
    """A Rich table or other renderable as lines."""
    options = _CONSOLE.options.update_width(max(_MIN_WRAP_WIDTH, width))
    rows = _CONSOLE.render_lines(renderable, options, pad=False)
    return [tuple(Segment(one_line(segment.text), segment.style) for segment in row) for row in rows]


def without_empty_segments(row: Iterable[Segment]) -> list[Segment]:
    return [segment for segment in row if segment.text]


def width_of(row: Line) -> int:
    """How many terminal cells a line takes."""
    return sum(segment.cell_length for segment in row)


def styled(row: Line, style: Style) -> Line:
    """The line with a style beneath those that it has."""
    return tuple(Segment.apply_style(row, style))


def fit(row: Line, width: int) -> Line:
    """The line in exactly `width` cells: padded, or cut with an ellipsis in the style of its last segment."""
    spare = width - width_of(row)
    if spare >= 0:
        return (*row, Segment(" " * spare))
    if width <= 0:
        return BLANK
    cut = Segment.adjust_line_length(list(row), width - 1)
    return (*cut, Segment("…", row[-1].style))


def spread(left: Line, right: Line, width: int) -> Line:
    """One line with `left` and `right` at its edges. If they do not both fit, the left one is cut."""
    if not right:
        return fit(left, width)
    return fit(left, width - width_of(right) - 1) + line(" ") + right


def table_row(widths: Sequence[int], *values: Fragment) -> Line:
    """Each value fitted to its column, with a space after it. A column of width 0 is left out."""
    row = BLANK
    for value, width in zip(values, widths, strict=True):
        if width:
            row += fit(line(value), width) + line(" ")
    return row


def side_by_side(left: Iterable[Line], right: Iterable[Line], left_width: int) -> list[Line]:
    """Two columns of lines as one, as long as the longer of them."""
    pairs = zip_longest(left, right, fillvalue=BLANK)
    return [fit(left_row, left_width) + right_row for left_row, right_row in pairs]


def prefixed(prefix: Line, rows: Iterable[Line]) -> list[Line]:
    return [prefix + row for row in rows]


def hanging_indent(marker: Line, rows: Sequence[Line]) -> list[Line]:
    """The rows behind a marker, such as a bullet: it starts the first, and the rest line up under that row's text."""
    first, *rest = rows or [BLANK]
    indent = line(" " * width_of(marker))
    return [marker + first, *prefixed(indent, rest)]


def divider(width: int, colours: ColourScheme) -> Line:
    return line(("─" * width, colours.faint))


def section_title(title: str, width: int, colours: ColourScheme, note: str = "") -> Line:
    """A divider with a title at its left end and a note at its right."""
    left = line((f"{title} ", colours.title))
    right = line((f" {note}" if note else "", colours.muted))
    return left + divider(width - width_of(left) - width_of(right), colours) + right


def bar(width: int, colours: ColourScheme, *shares: tuple[float, Style]) -> Line:
    """A bar filled with shares of the whole, side by side. A share above zero takes at least one cell."""
    filled: list[Fragment] = []
    unfilled = width
    for share, style in shares:
        length = max(1, round(share * width)) if share > 0 else 0
        length = min(length, unfilled)
        filled.append(("━" * length, style))
        unfilled -= length
    return line(*filled) + divider(unfilled, colours)


def progress_line(progress: Progress, colours: ColourScheme, time_left: str) -> Line:
    """What the backend is doing, with a bar and a percentage if the total is known."""
    if not progress.total:
        return line((f"● {progress.label}…", colours.accent))
    share = min(1, progress.done / progress.total)
    estimate = f" · {time_left}" if time_left else ""
    words = line((f" {share:4.0%} ", colours.muted), (progress.label, colours.accent), (estimate, colours.muted))
    return bar(_PROGRESS_BAR_WIDTH, colours, (share, colours.accent)) + words


def key_hints(hints: Iterable[KeyHint], width: int, colours: ColourScheme) -> Line:
    """Keys and what they do, after a margin of one cell: as many from the start as fit in `width`."""
    row = BLANK
    for key, action in hints:
        longer = row + line((key, colours.text), (f" {action}{_HINT_GAP}", colours.muted))
        if width_of(longer) - len(_HINT_GAP) > width:
            break
        row = longer
    return line(" ") + row
