"""A reply as tokens coloured by probability, with a cursor. Only the rows in view are drawn."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.geometry import Offset, Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tokenglass.configs import one_line
from tokenglass.engine.events import Token
from tokenglass.tui.formatting import probability_of
from tokenglass.tui.ranges import clamp
from tokenglass.tui.theme import ColourScheme

_CURSOR_STYLE = Style(reverse=True, bold=True)
_UNSURE_BELOW = 0.5  # probability
_NEWLINE = "↵"  # as `one_line` shows it
_MIN_WIDTH = 4


class TokenPiece(NamedTuple):
    """The part of a token's text that lies on one row."""

    token_index: int
    column: int
    text: str


class TokenMap(ScrollView):
    BINDINGS = [
        Binding("left,h", "move_tokens(-1)"),
        Binding("right,l", "move_tokens(1)"),
        Binding("up,k", "move_rows(-1)"),
        Binding("down,j", "move_rows(1)"),
        Binding("pageup", "move_rows(-10)"),
        Binding("pagedown", "move_rows(10)"),
        Binding("n", "find_unsure(1)"),
        Binding("N", "find_unsure(-1)"),
        Binding("home,g", "first_token"),
        Binding("end,G", "last_token"),
    ]

    def __init__(self, tokens: list[Token], colours: ColourScheme, cursor_moved: Callable[[], None]) -> None:
        super().__init__()
        self.cursor = 0  # the index of a token
        self._tokens = tokens
        self._colours = colours
        self._cursor_moved = cursor_moved
        self._rows: list[list[TokenPiece]] = []
        self._token_starts: list[Offset] = []

    def on_resize(self) -> None:
        width = max(_MIN_WIDTH, self.size.width - 2)
        self._flow_tokens(width)
        self.virtual_size = Size(width, len(self._rows))
        self.move_cursor(self.cursor)

    def _flow_tokens(self, width: int) -> None:
        """Lay the tokens out in rows. A row ends at a newline, or before a piece that would not fit."""
        self._rows = [[]]
        self._token_starts = []
        column = 0
        row_has_ended = False
        for token_index, token in enumerate(self._tokens):
            for piece_index, text in enumerate(_pieces(token, width)):
                if row_has_ended or column + cell_len(text) > width:
                    self._rows.append([])
                    column = 0
                if piece_index == 0:
                    self._token_starts.append(Offset(x=column, y=len(self._rows) - 1))
                self._rows[-1].append(TokenPiece(token_index, column, text))
                column += cell_len(text)
                row_has_ended = text.endswith(_NEWLINE)

    def render_line(self, y: int) -> Strip:
        row_index = y + self.scroll_offset.y
        pieces = self._rows[row_index] if row_index < len(self._rows) else []
        segments = [Segment(piece.text, self._piece_style(piece)) for piece in pieces]
        return Strip(segments).apply_style(self.rich_style)

    def _piece_style(self, piece: TokenPiece) -> Style:
        token = self._tokens[piece.token_index]
        style = self._colours.for_probability(probability_of(token.logprob))
        is_stand_in = not token.text or piece.text == _NEWLINE
        if is_stand_in:
            style += self._colours.muted
        if piece.token_index == self.cursor:
            style += _CURSOR_STYLE
        return style

    def move_cursor(self, token_index: int) -> None:
        self.cursor = clamp(token_index, 0, len(self._tokens) - 1)
        if self._token_starts:
            row = self._token_starts[self.cursor].y
            self.scroll_to_region(Region(x=0, y=row, width=1, height=1), animate=False, immediate=True)
        self.refresh()
        self._cursor_moved()

    def _move_cursor_near(self, row: int, column: int) -> None:
        """Move to the token that covers a cell, or to the nearest one."""
        pieces = self._rows[clamp(row, 0, len(self._rows) - 1)]
        if pieces:
            pieces_begun = bisect_right(pieces, column, key=lambda piece: piece.column)
            self.move_cursor(pieces[max(0, pieces_begun - 1)].token_index)

    def action_move_tokens(self, step: int) -> None:
        self.move_cursor(self.cursor + step)

    def action_first_token(self) -> None:
        self.move_cursor(0)

    def action_last_token(self) -> None:
        self.move_cursor(len(self._tokens) - 1)

    def action_move_rows(self, step: int) -> None:
        """Move up or down. Where that lands on the same token, which spans rows, move to its neighbour."""
        cursor_before = self.cursor
        start = self._token_starts[self.cursor]
        target_row = start.y + step
        self._move_cursor_near(target_row, start.x)
        if self.cursor == cursor_before and 0 <= target_row < len(self._rows):
            self.action_move_tokens(1 if step > 0 else -1)

    def action_find_unsure(self, direction: int) -> None:
        """Move to the next or the previous token that the model was unsure of, if there is one."""
        index = self.cursor + direction
        while 0 <= index < len(self._tokens):
            probability = probability_of(self._tokens[index].logprob)
            if probability is not None and probability < _UNSURE_BELOW:
                self.move_cursor(index)
                return
            index += direction
        self.move_cursor(self.cursor)  # brings it back into view

    def on_click(self, event: events.Click) -> None:
        self._move_cursor_near(event.y + self.scroll_offset.y, event.x)


def _pieces(token: Token, width: int) -> Iterator[str]:
    """A token's label, cut after each newline and wherever it is wider than a row."""
    label = one_line(_label(token))
    with_breaks = label.replace(_NEWLINE, f"{_NEWLINE}\n").removesuffix("\n")
    for text in with_breaks.split("\n"):
        if cell_len(text) <= width:
            yield text
        else:
            yield from chop_cells(text, width)


def _label(token: Token) -> str:
    """What a token emitted. For one that emitted nothing, its bytes if they wait for more, or else its piece."""
    if token.text:
        return token.text
    if token.pending and token.id is not None:
        return f"‹{token.raw}›"
    return token.piece or "∅"
