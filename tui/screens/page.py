"""What the full-screen views share: a title, scrolling lines and a row of keys."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.geometry import Size
from textual.screen import ModalScreen
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tokenglass.tui.lines import Line, fit, hints, line
from tokenglass.tui.session import Session
from tokenglass.tui.theme import INKS
from tokenglass.tui.widgets.canvas import Canvas

T = TypeVar("T")


class Drawing(Canvas):
    """A canvas that a function of its width fills."""

    def __init__(self, session: Session, rows: Callable[[int], Sequence[Line]], classes: str = "") -> None:
        super().__init__(session)
        self._rows = rows
        self.set_classes(classes)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self._rows(width)


class Pager(ScrollView):
    BINDINGS = [Binding("j", "scroll_down"), Binding("k", "scroll_up"), Binding("space", "page_down")]

    def __init__(self, rows: Callable[[int], Sequence[Line]], follow: bool = False) -> None:
        super().__init__()
        self._rows, self._follow = rows, follow
        self.lines: Sequence[Line] = ()

    def redraw(self) -> None:
        width, at_end = self.size.width - 2, self.scroll_y >= self.max_scroll_y
        if width > 0:
            self.lines = self._rows(width)
            self.virtual_size = Size(width, len(self.lines))
            self.refresh()
            if self._follow and at_end:
                self.scroll_end(animate=False)

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        row = self.lines[y] if y < len(self.lines) else ()
        return Strip([segment for segment in row if segment.text]).apply_style(self.rich_style)


class Page(ModalScreen[T]):
    BINDINGS = [Binding("escape,q,ctrl+c", "close")]
    KEYS: tuple[tuple[str, str], ...] = (("↑↓", "scroll"), ("Esc", "back"))
    heading = ""
    follow = False  # keep the end in view

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.ink = session, INKS[session.settings.theme]

    def rows(self, width: int) -> Sequence[Line]:
        raise NotImplementedError

    def body(self) -> ComposeResult:
        yield Pager(self.rows, self.follow)

    def subheading(self) -> Line:
        return ()

    def compose(self) -> ComposeResult:
        title = line((f" ◇ {self.heading}  ", self.ink.title))
        yield Drawing(self.session, lambda width: [fit(title + self.subheading(), width - 1)], "title")
        yield from self.body()
        yield Drawing(self.session, lambda width: [line(" ") + hints(self.ink, width - 2, *self.KEYS)])

    def redraw(self) -> None:
        for widget in self.query("*"):
            if isinstance(widget, Canvas | Pager):
                widget.redraw()

    def action_close(self) -> None:
        self.dismiss()
