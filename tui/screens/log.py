"""The page that shows llama.cpp's own log."""

from tokenglass.tui.lines import Line, line, wrap
from tokenglass.tui.screens.page import Page


class LogPage(Page[None]):
    FOLLOW_END = True
    heading = "Native log"

    def rows(self, width: int) -> list[Line]:
        colours = self.colours
        rows: list[Line] = []
        for entry in list(self.session.runner.log):  # a copy, because the backend's thread adds to it
            style = colours.for_log_level(entry.level, ordinary=colours.text)
            rows += wrap(width, (entry.text, style))
        return rows or [line(("Nothing has been logged.", colours.muted))]
