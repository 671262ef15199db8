"""Tables and small charts for a terminal."""

import math
import string
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from tokenglass.configs import one_line

_COLUMN_GAP = 2  # of a table

# A chart of columns. Sizes count characters.
_EIGHTHS = 8
_BLOCKS = " ▁▂▃▄▅▆▇█"  # by the eighths of a cell that are filled
_COLUMNS_HEIGHT = 4
_COLUMNS_AXIS = 8  # the labels and the line of the y axis
_MAX_COLUMN_WIDTH = 3
_MIN_PLOT_WIDTH = 8
_MIN_LAYER_LIMIT = 0.02  # no smaller relative error is shown in red

_BARS_MARGIN = 12  # for the value after a bar
_MIN_LONGEST_BAR = 10
_MAX_WHOLE_BAR = 50
_SHARE_MARGIN = 8  # for a percentage and the spaces
_BAR_ENDS = ["", *"▏▎▍▌▋▊▉"]  # by the eighths of the last cell

_SCATTER_HEIGHT = 9
_SCATTER_AXIS = 9
_SCATTER_MARGIN = 12
_MAX_SCATTER_WIDTH = 56
_ROWS_PER_LABEL = 4
_SMALLEST_Y = 1e-9  # zero has no logarithm
_POINT_MARKS = string.digits[1:] + string.ascii_letters


def grid(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table in which every cell is plain text, and None is a dash."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="dim")
    for head in heads:
        table.add_column(Text(head), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def grids(heads: Sequence[str], rows: Sequence[Sequence[str]], width: int, name_columns: int) -> list[Table]:
    """A table, in as many parts as it takes to break no word. Each part repeats the first `name_columns`."""
    least_widths = [_longest_word(column) for column in zip(heads, *rows, strict=True)]
    names = list(range(name_columns))
    parts = [list(names)]
    for index in range(name_columns, len(heads)):
        part_width = sum(least_widths[column] + _COLUMN_GAP for column in (*parts[-1], index))
        if part_width > width and parts[-1] != names:
            parts.append(list(names))
        parts[-1].append(index)

    tables = []
    for part in parts:
        table = grid([heads[index] for index in part], [[row[index] for index in part] for row in rows])
        natural_widths = [max(cell_len(cells[index]) for cells in (heads, *rows)) for index in part]
        widths = _shared_out(width - _COLUMN_GAP * len(part), [least_widths[index] for index in part], natural_widths)
        for column, column_width in zip(table.columns, widths, strict=True):
            column.width = column_width
        tables.append(table)
    return tables


def _longest_word(texts: Iterable[str]) -> int:
    return max((cell_len(word) for text in texts for word in text.split()), default=1)


def _shared_out(room: int, least: list[int], wanted: list[int]) -> list[int]:
    """Widths from the `least` up to the `wanted`, within `room`. Those that lack little get it first."""
    widths = list(least)
    for index in sorted(range(len(widths)), key=lambda index: wanted[index] - least[index]):
        widths[index] += max(0, min(wanted[index] - least[index], room - sum(widths)))
    return widths


def _cell(value: object) -> Text:
    return Text("–" if value is None else one_line(str(value)))


def columns(title: str, values: Sequence[float | None], limit: float, width: int, ends: tuple[str, str]) -> Text:
    """A chart with a column for each value, and the labels `ends` under the first and the last.

    Columns above `limit` are red, and the scale reaches at least that, so noise looks flat. None is not finite. When
    there are more values than room, a column is the largest of its share.
    """
    plot_width = max(_MIN_PLOT_WIDTH, width - _COLUMNS_AXIS - 1)
    peaks = _peaks(values, plot_width)
    column_width = min(_MAX_COLUMN_WIDTH, plot_width // len(peaks))
    top = max([limit, *filter(math.isfinite, peaks)]) or 1

    chart = Text(f"{title}\n", no_wrap=True)
    chart.stylize("bold")
    for row in reversed(range(_COLUMNS_HEIGHT)):
        chart.append(_columns_axis(row, top), "dim")
        for peak in peaks:
            colour = "red" if peak > limit else "green"
            chart.append(_block(peak / top, row) * column_width, colour)
        chart.append("\n")
    first_label, last_label = ends
    room_for_last = len(peaks) * column_width - len(first_label) - 1
    chart.append(f"{' ' * _COLUMNS_AXIS}{first_label} {last_label.rjust(room_for_last)}", "dim")
    return chart


def _peaks(values: Sequence[float | None], most: int) -> list[float]:
    """At most so many numbers, each the largest of an equal share of the values. None counts as infinite."""
    numbers = [math.inf if value is None else value for value in values]
    share = math.ceil(len(numbers) / most)
    return [max(numbers[start : start + share]) for start in range(0, len(numbers), share)]


def _columns_axis(row: int, top: float) -> str:
    """The y axis beside a row, counted from the bottom."""
    if row == _COLUMNS_HEIGHT - 1:
        return f"{top:7.2g}┤"
    label = "0│" if row == 0 else "│"
    return label.rjust(_COLUMNS_AXIS)


def _block(height: float, row: int) -> str:
    """The character in this row of a column, whose height is a share of the chart's. Even zero shows an eighth."""
    column_eighths = max(1, round(min(height, 1) * _COLUMNS_HEIGHT * _EIGHTHS))
    eighths_in_row = column_eighths - row * _EIGHTHS
    return _BLOCKS[max(0, min(_EIGHTHS, eighths_in_row))]


def by_layer(errors: Sequence[float], first: int | None, width: int) -> Text:
    """A chart of the relative error at the input and after each layer. `first` is the first layer that is wrong.

    The errors before that layer set the limit above which a column is red.
    """
    if first is None:
        sound_errors = errors
    elif first > 0:
        sound_errors = errors[: first + 1]  # the input's comes before those of the layers
    else:
        sound_errors = errors[:first]
    limit = max([_MIN_LAYER_LIMIT, *sound_errors])
    last_layer = len(errors) - 2
    return columns("Relative error by layer", errors, limit, width, ("input", f"layer {last_layer}"))


def bars(rows: Sequence[tuple[str, float]], width: int) -> Text:
    """A labelled horizontal bar for each row."""
    label_width = max(len(label) for label, _ in rows)
    top = max(value for _, value in rows) or 1
    longest_bar = max(_MIN_LONGEST_BAR, width - label_width - _BARS_MARGIN)
    chart = Text(no_wrap=True)
    for label, value in rows:
        chart.append(f"{label:<{label_width}} ")
        chart.append("█" * round(value / top * longest_bar), "cyan")
        chart.append(f" {value:.1f}\n")
    return chart


def shares(rows: Sequence[tuple[str, float, str]], width: int) -> Text:
    """A bar for each part of a whole. A row is its label, its value, and that value in words."""
    label_width = max(len(label) for label, _, _ in rows)
    words_width = max(len(words) for _, _, words in rows)
    total = sum(value for _, value, _ in rows) or 1
    whole_bar = max(_MIN_LONGEST_BAR, min(_MAX_WHOLE_BAR, width - label_width - words_width - _SHARE_MARGIN))
    lines = []
    for label, value, words in rows:
        figures = f"{label:<{label_width}} {words:>{words_width}} {value / total:4.0%} "
        cells, eighths = divmod(round(value / total * whole_bar * _EIGHTHS), _EIGHTHS)
        lines.append(Text.assemble(figures, ("█" * cells + _BAR_ENDS[eighths], "cyan")))
    return Text("\n", no_wrap=True).join(lines)


def scatter(title: str, points: Sequence[tuple[str, float, float]], width: int, form: Callable[[float], str]) -> Text:
    """Numbered points, with a logarithmic y and a legend. A point is its name, x and y; `form` spells an x."""
    names = [name for name, _, _ in points]
    xs = [x for _, x, _ in points]
    log_ys = [math.log10(max(y, _SMALLEST_Y)) for _, _, y in points]
    plot_width = max(_MIN_PLOT_WIDTH, min(_MAX_SCATTER_WIDTH, width - _SCATTER_MARGIN))

    chart = Text(no_wrap=True)
    chart.append(f"{one_line(title)}\n", "bold")
    for row, cells in enumerate(_plot(xs, log_ys, plot_width)):
        chart.append(_scatter_axis(row, log_ys), "dim")
        chart.append("".join(cells).rstrip() + "\n", "bold cyan")

    indent = " " * _SCATTER_AXIS
    x_axis = "└".rjust(_SCATTER_AXIS) + "─" * plot_width
    lowest_x = form(min(xs))
    highest_x = form(max(xs)).rjust(plot_width - len(lowest_x))
    chart.append(f"{x_axis}\n{indent}{lowest_x}{highest_x}\n", "dim")
    legend = [f"{indent}{mark} {one_line(name)}" for mark, name in zip(_POINT_MARKS, names, strict=False)]
    chart.append("\n".join(legend))
    return chart


def _plot(xs: list[float], ys: list[float], width: int) -> list[list[str]]:
    """Rows of cells from the top down, with a mark for each point."""
    x_range = (max(xs) - min(xs)) or 1
    y_range = (max(ys) - min(ys)) or 1
    rows = [[" "] * width for _ in range(_SCATTER_HEIGHT)]
    for mark, x, y in zip(_POINT_MARKS, xs, ys, strict=False):
        cells = rows[round((max(ys) - y) / y_range * (_SCATTER_HEIGHT - 1))]
        column = round((x - min(xs)) / x_range * (width - 1))
        cells[_free_column_near(column, cells)] = mark
    return rows


def _free_column_near(column: int, cells: list[str]) -> int:
    """The nearest empty cell, so that close points do not hide each other. If there is none, the column itself."""
    for nearby in (column, column - 1, column + 1, column - 2):
        if 0 <= nearby < len(cells) and cells[nearby] == " ":
            return nearby
    return column


def _scatter_axis(row: int, log_ys: list[float]) -> str:
    """The y axis beside a row, counted from the top."""
    if row % _ROWS_PER_LABEL:
        return "│".rjust(_SCATTER_AXIS)
    log_y = max(log_ys) - (max(log_ys) - min(log_ys)) * row / (_SCATTER_HEIGHT - 1)
    return f"{10**log_y:8.2g}┤"
