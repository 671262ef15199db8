"""A widget that draws its own lines and repaints only the rows that changed."""

from collections.abc import Sequence
from functools import lru_cache

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tokenglass.tui.lines import Line
from tokenglass.tui.session import Session
from tokenglass.tui.theme import INKS, Ink


class Canvas(Widget):
    """It takes a margin, but no border or padding: its strips go to the screen as they are.

    A line that merely scrolls keeps its strip, and with it the escape codes that Textual has made for it.
    """

    ALLOW_SELECT = False

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.lines: Sequence[Line] = ()
        self._painted_width = 0
        self._strips: list[Strip] = []
        self._strip = lru_cache(256)(self._paint)

    @property
    def ink(self) -> Ink:
        return INKS[self.session.settings.theme]

    def draw(self, width: int, height: int) -> Sequence[Line]:
        raise NotImplementedError

    def _paint(self, row: Line) -> Strip:
        strip = Strip([segment for segment in row if segment.text]).adjust_cell_length(self._painted_width)
        strip = strip.apply_style(self._base)
        for each in self._filters:
            strip = strip.apply_filter(each, self._background)
        return strip

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._painted_width = 0

    def redraw(self) -> None:
        width, height = self.size
        if not (self.display and width and height):
            return
        if width != self._painted_width:
            self._painted_width, self._filters = width, self.get_line_filters()
            self._base, self._background = self.rich_style, self.background_colors[1]
            self._strip.cache_clear()
        self.lines = self.draw(width, height)[:height]
        rows = *self.lines, *[()] * (height - len(self.lines))
        old, self._strips = self._strips, [self._strip(row) for row in rows]
        changed = [y for y, strip in enumerate(self._strips) if y >= len(old) or strip is not old[y]]
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_lines(self, crop: Region) -> list[Strip]:
        if self.size != (self._painted_width, len(self._strips)):
            self.redraw()
        blank = Strip.blank(self.size.width)
        return [(self._strips[y] if y < len(self._strips) else blank).crop(crop.x, crop.right) for y in crop.line_range]
