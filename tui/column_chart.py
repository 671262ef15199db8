"""A chart with a column for each reply of a conversation."""

from collections.abc import Callable, Sequence

from tokenglass.tui.formatting import ABSENT
from tokenglass.tui.lines import Fragment, Line, line
from tokenglass.tui.theme import ColourScheme

Figure = float | None

_BLOCKS = " ▁▂▃▄▅▆▇█"  # by the eighths of a cell that are filled
_EIGHTHS = 8
_AXIS_WIDTH = 14
_WIDEST_COLUMN = 8  # with the gap after it


def column_chart(
    values: Sequence[Figure],
    as_text: Callable[[float], str],
    width: int,
    height: int,
    colours: ColourScheme,
    lower_parts: Sequence[Figure] = (),
) -> list[Line]:
    """The latest values that fit, on a scale from zero, numbered below. A lower part of a column has its own colour."""
    room = max(1, width - _AXIS_WIDTH)
    first = max(0, len(values) - room)
    step = min(_WIDEST_COLUMN, room // (len(values) - first))
    filled_width = max(1, step - 1)
    top = max((value for value in values[first:] if value is not None), default=0)

    rows = []
    for row in reversed(range(height)):
        axis = "│"
        if row == height - 1 and top:
            axis = f"{as_text(top)} ┤"
        elif row == 0:
            axis = "0 ┤"
        cells: list[Fragment] = [(axis.rjust(_AXIS_WIDTH), colours.muted)]
        for index in range(first, len(values)):
            value = values[index]
            if value is None:
                cells.append(((ABSENT if row == 0 else "").ljust(step), colours.muted))
                continue
            lower_part = lower_parts[index] if lower_parts else None
            cell_bottom = top * row / height
            cell_top = min(value, top * (row + 1) / height)
            is_mostly_lower_part = (lower_part or 0) > (cell_bottom + cell_top) / 2
            style = colours.user if is_mostly_lower_part else colours.accent
            cells.append(((_block(value / (top or 1) * height, row) * filled_width).ljust(step), style))
        rows.append(line(*cells))
    rows.append(line((" " * _AXIS_WIDTH + _numbers(first + 1, len(values), step), colours.muted)))
    return rows


def _block(column_height: float, row: int) -> str:
    """The character in a row, counted from the bottom, of a column of so many rows. Even zero shows an eighth."""
    eighths = max(1, round(column_height * _EIGHTHS)) - row * _EIGHTHS
    return _BLOCKS[max(0, min(_EIGHTHS, eighths))]


def _numbers(first: int, last: int, step: int) -> str:
    """The numbers of the columns, leaving out those that would touch the one before."""
    text = ""
    for number in range(first, last + 1):
        column = (number - first) * step
        if column >= len(text):
            text = f"{text.ljust(column)}{number} "
    return text
