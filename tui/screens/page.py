"""What the full-screen pages share: a title, scrolling lines and a row of keys."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.geometry import Size
from textual.screen import ModalScreen
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tokenglass.tui.lines import BLANK, KeyHint, Line, fit, key_hints, line, without_empty_segments
from tokenglass.tui.session import Session
from tokenglass.tui.theme import SCHEMES
from tokenglass.tui.widgets.canvas import Canvas

T = TypeVar("T")
RowsForWidth = Callable[[int], Sequence[Line]]


class Drawing(Canvas):
    """A canvas that shows whatever a function gives for its width."""

    def __init__(self, session: Session, rows_for_width: RowsForWidth, *, classes: str = "") -> None:
        super().__init__(session)
        self._rows_for_width = rows_for_width
        self.set_classes(classes)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self._rows_for_width(width)


class Pager(ScrollView):
    """Scrolls through whatever a function gives for its width."""

    BINDINGS = [Binding("j", "scroll_down"), Binding("k", "scroll_up"), Binding("space", "page_down")]

    def __init__(self, rows_for_width: RowsForWidth, *, follow_end: bool) -> None:
        """With `follow_end`, the last row stays in view as rows are added, unless the user has scrolled up."""
        super().__init__()
        self._rows_for_width = rows_for_width
        self._follow_end = follow_end
        self._rows: Sequence[Line] = ()

    def redraw(self) -> None:
        """Ask for the rows again, and show them."""
        width = self.size.width - 2
        if width <= 0:
            return
        was_at_end = self.scroll_y >= self.max_scroll_y
        self._rows = self._rows_for_width(width)
        self.virtual_size = Size(width, len(self._rows))
        self.refresh()
        if self._follow_end and was_at_end:
            self.scroll_end(animate=False)

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        index = y + self.scroll_offset.y
        row = self._rows[index] if index < len(self._rows) else BLANK
        return Strip(without_empty_segments(row)).apply_style(self.rich_style)


class Page(ModalScreen[T]):
    """A screen over the chat. A subclass gives its `rows`, which scroll, or else a whole `body` of its own."""

    BINDINGS = [Binding("escape,q,ctrl+c", "close")]
    KEY_HINTS: Sequence[KeyHint] = [("↑↓", "scroll"), ("Esc", "back")]
    FOLLOW_END = False
    heading = ""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.colours = SCHEMES[session.settings.theme]

    def rows(self, width: int) -> Sequence[Line]:
        raise NotImplementedError

    def body(self) -> ComposeResult:
        """The widgets between the title and the keys."""
        yield Pager(self.rows, follow_end=self.FOLLOW_END)

    def subheading(self) -> Line:
        """What follows the heading, on the same row."""
        return BLANK

    def useful_keys(self) -> Sequence[KeyHint]:
        return self.KEY_HINTS

    def compose(self) -> ComposeResult:
        yield Drawing(self.session, self._title_rows, classes="title")
        yield from self.body()
        yield Drawing(self.session, self._key_rows)

    def _title_rows(self, width: int) -> list[Line]:
        heading = line((f" ◇ {self.heading}  ", self.colours.title))
        return [fit(heading + self.subheading(), width - 1)]

    def _key_rows(self, width: int) -> list[Line]:
        return [key_hints(self.useful_keys(), width - 2, self.colours)]

    def redraw(self) -> None:
        for widget in self.query("*"):
            if isinstance(widget, Canvas | Pager):
                widget.redraw()

    def action_close(self) -> None:
        self.dismiss()
