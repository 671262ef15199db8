"""A widget that draws its own lines and repaints only the rows that changed."""

from collections.abc import Sequence
from functools import lru_cache

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tokenglass.tui.lines import BLANK, Line, without_empty_segments
from tokenglass.tui.session import Session
from tokenglass.tui.theme import SCHEMES, ColourScheme


class Canvas(Widget):
    """A widget whose subclass gives its lines in `draw`. Each line becomes one of Textual's strips.

    It takes a margin, but no border or padding: its strips go to the screen as they are. A line that merely scrolls
    keeps its strip, and with it the escape codes that Textual has made for it.
    """

    ALLOW_SELECT = False

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.lines: Sequence[Line] = ()
        self._strips: list[Strip] = []
        self._strip_width = 0  # of the cached strips; 0 when they are out of date
        self._cached_strip = lru_cache(256)(self._make_strip)

    @property
    def colours(self) -> ColourScheme:
        return SCHEMES[self.session.settings.theme]

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """The lines to show. Whatever does not fit is cut off."""
        raise NotImplementedError

    def redraw(self) -> None:
        """Draw again, and have Textual repaint from the first row that changed to the last."""
        width, height = self.size
        if not (self.display and width and height):
            self._strip_width = 0  # so that it is drawn anew when it is shown
            return
        if width != self._strip_width:
            self._reset_strips(width)
        self.lines = self.draw(width, height)[:height]
        padding = [BLANK] * (height - len(self.lines))
        old_strips = self._strips
        self._strips = [self._cached_strip(row) for row in (*self.lines, *padding)]
        changed = [y for y, strip in enumerate(self._strips) if y >= len(old_strips) or strip is not old_strips[y]]
        if changed:
            self.refresh(Region(x=0, y=changed[0], width=width, height=changed[-1] - changed[0] + 1))

    def _reset_strips(self, width: int) -> None:
        """Forget the cached strips, and look up once what every new one needs from the widget's styles."""
        self._strip_width = width
        self._strip_filters = self.get_line_filters()
        self._strip_style = self.rich_style
        _, self._strip_background = self.background_colors
        self._cached_strip.cache_clear()

    def _make_strip(self, row: Line) -> Strip:
        strip = Strip(without_empty_segments(row)).adjust_cell_length(self._strip_width)
        strip = strip.apply_style(self._strip_style)
        for line_filter in self._strip_filters:
            strip = strip.apply_filter(line_filter, self._strip_background)
        return strip

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strip_width = 0

    def render_lines(self, crop: Region) -> list[Strip]:
        """Give Textual the strips of a region, drawing them first if the size or the styles have changed."""
        if self.size != (self._strip_width, len(self._strips)):
            self.redraw()
        blank = Strip.blank(self.size.width)
        strips = [self._strips[y] if y < len(self._strips) else blank for y in crop.line_range]
        return [strip.crop(crop.x, crop.right) for strip in strips]
