"""A reply as tokens coloured by probability, with a cursor. Only the rows in view are drawn."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tokenglass.configs import one_line
from tokenglass.engine.events import Token
from tokenglass.tui.lines import probability
from tokenglass.tui.theme import Ink

_CURSOR = Style(reverse=True, bold=True)
_UNSURE = 0.5


class Cell(NamedTuple):
    token: int
    column: int
    text: str


def _label(token: Token) -> str:
    """What a token emitted; for one that emitted nothing, what it was."""
    if token.text:
        return token.text
    if token.pending and token.id is not None:
        return f"‹{token.raw}›"
    return token.piece or "∅"


class TokenMap(ScrollView):
    BINDINGS = [("left,h", "step(-1)"), ("right,l", "step(1)"), ("up,k", "row(-1)"), ("down,j", "row(1)")]
    BINDINGS += [("pageup", "row(-10)"), ("pagedown", "row(10)"), ("n", "unsure(1)"), ("N", "unsure(-1)")]
    BINDINGS += [("home,g", "step(-100000000)"), ("end,G", "step(100000000)")]

    def __init__(self, tokens: list[Token], ink: Ink, moved: Callable[[], None]) -> None:
        super().__init__()
        self._tokens, self._ink, self._moved = tokens, ink, moved
        self._rows: list[list[Cell]] = []
        self._places: list[tuple[int, int]] = []  # each token's first row and column
        self.cursor = 0

    def on_resize(self) -> None:
        width, column = max(4, self.size.width - 2), 0
        self._rows, self._places = [[]], []
        for index, token in enumerate(self._tokens):
            for source in one_line(_label(token)).replace("↵", "↵\n").removesuffix("\n").split("\n"):
                for text in [source] if cell_len(source) <= width else chop_cells(source, width):
                    if column + cell_len(text) > width:
                        self._rows.append([])
                        column = 0
                    if len(self._places) == index:
                        self._places.append((len(self._rows) - 1, column))
                    self._rows[-1].append(Cell(index, column, text))
                    column = width + 1 if text.endswith("↵") else column + cell_len(text)
        self.virtual_size = Size(width, len(self._rows))
        self.go(self.cursor)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        segments = []
        for cell in self._rows[y] if y < len(self._rows) else ():
            token = self._tokens[cell.token]
            style = self._ink.band(probability(token.logprob))
            style += self._ink.muted if not token.text or cell.text == "↵" else None
            segments.append(Segment(cell.text, style + _CURSOR if cell.token == self.cursor else style))
        return Strip(segments).apply_style(self.rich_style)

    def go(self, index: int) -> None:
        self.cursor = max(0, min(len(self._tokens) - 1, index))
        if self._places:
            self.scroll_to_region(Region(0, self._places[self.cursor][0], 1, 1), animate=False, immediate=True)
        self.refresh()
        self._moved()

    def _go_near(self, row: int, column: int) -> None:
        cells = self._rows[max(0, min(len(self._rows) - 1, row))]
        if cells:
            self.go(cells[max(0, bisect_right(cells, column, key=lambda cell: cell.column) - 1)].token)

    def action_step(self, step: int) -> None:
        self.go(self.cursor + step)

    def action_row(self, step: int) -> None:
        before, (row, column) = self.cursor, self._places[self.cursor]
        self._go_near(row + step, column)
        if self.cursor == before and 0 <= row + step < len(self._rows):  # a token that spans rows
            self.action_step(1 if step > 0 else -1)

    def action_unsure(self, step: int) -> None:
        later = range(self.cursor + step, len(self._tokens) if step > 0 else -1, step)
        chances = ((index, probability(self._tokens[index].logprob)) for index in later)
        self.go(next((index for index, chance in chances if chance is not None and chance < _UNSURE), self.cursor))

    def on_click(self, event: events.Click) -> None:
        self._go_near(event.y + self.scroll_offset.y, event.x)
