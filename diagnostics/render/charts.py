"""Tables and small charts for a terminal."""

import math
import string
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from tokenglass.configs import one_line

_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 4


def grid(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table in which every cell is plain text, and None is a dash."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="dim")
    for head in heads:
        table.add_column(Text(head), overflow="fold")
    for row in rows:
        table.add_row(*(Text("–" if cell is None else one_line(str(cell))) for cell in row))
    return table


def columns(title: str, values: Sequence[float | None], limit: float, width: int, ends: tuple[str, str]) -> Text:
    """Columns above `limit` are red, and the scale reaches at least that, so noise looks flat. None is not finite.

    When there are more values than room, a column is the largest of its share.
    """
    numbers = [math.inf if value is None else value for value in values]
    room = max(8, width - 9)
    share = math.ceil(len(numbers) / room)
    peaks = [max(numbers[at : at + share]) for at in range(0, len(numbers), share)]
    wide = max(1, min(3, room // len(peaks)))
    top = max([limit, *filter(math.isfinite, peaks)]) or 1
    chart = Text(f"{title}\n", no_wrap=True)
    chart.stylize("bold")
    for row in reversed(range(_HEIGHT)):
        chart.append(f"{top:7.2g}┤" if row == _HEIGHT - 1 else f"{'' if row else 0:>7}│", "dim")
        for peak in peaks:
            eighths = max(1, round(min(peak / top, 1) * _HEIGHT * 8)) - row * 8
            chart.append(_BLOCKS[max(0, min(8, eighths))] * wide, "red" if peak > limit else "green")
        chart.append("\n")
    return chart.append(" " * 8 + f"{ends[0]} " + ends[1].rjust(len(peaks) * wide - len(ends[0]) - 1), "dim")


def by_layer(errors: Sequence[float], first: int | None, width: int) -> Text:
    limit = max([0.02, *errors[: len(errors) if first is None else first + (first > 0)]])
    return columns("Relative error by layer", errors, limit, width, ("input", f"layer {len(errors) - 2}"))


def bars(rows: Sequence[tuple[str, float]], width: int) -> Text:
    """A labelled horizontal bar for each row."""
    label, top = max(len(name) for name, _ in rows), max(value for _, value in rows) or 1
    room, chart = max(10, width - label - 12), Text(no_wrap=True)
    for name, value in rows:
        chart.append(f"{name:<{label}} ").append("█" * round(value / top * room), "cyan").append(f" {value:.1f}\n")
    return chart


def scatter(title: str, points: Sequence[tuple[str, float, float]], width: int, form: Callable[[float], str]) -> Text:
    """Numbered points, with a logarithmic y and a legend. `form` spells an x."""
    xs, ys = [x for _, x, _ in points], [math.log10(max(y, 1e-9)) for *_, y in points]
    room, height, marks = max(8, min(56, width - 12)), 9, string.digits[1:] + string.ascii_letters
    cells = [[" "] * room for _ in range(height)]
    for mark, x, y in zip(marks, xs, ys, strict=False):
        row = cells[round((max(ys) - y) / (max(ys) - min(ys) or 1) * (height - 1))]
        at = round((x - min(xs)) / (max(xs) - min(xs) or 1) * (room - 1))
        row[next((near for near in (at, at - 1, at + 1, at - 2) if row[near : near + 1] == [" "]), at)] = mark
    chart = Text(no_wrap=True).append(f"{one_line(title)}\n", "bold")
    for number, row in enumerate(cells):
        label = (
            f"{10 ** (max(ys) - (max(ys) - min(ys)) * number / (height - 1)):8.2g}┤"
            if number % 4 == 0
            else " " * 8 + "│"
        )
        chart.append(label, "dim").append("".join(row).rstrip() + "\n", "bold cyan")
    chart.append(f"{'':8}└{'─' * room}\n{'':9}{form(min(xs))}{form(max(xs)).rjust(room - len(form(min(xs))))}\n", "dim")
    return chart.append(
        "\n".join(f"{'':9}{mark} {one_line(name)}" for mark, (name, *_) in zip(marks, points, strict=False))
    )
