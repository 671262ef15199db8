"""llama.cpp's own log."""

from tokenglass.tui.lines import Line, line, wrap
from tokenglass.tui.screens.page import Page


class NativeLog(Page[None]):
    heading = "Native log"
    follow = True

    def rows(self, width: int) -> list[Line]:
        ink, log = self.ink, list(self.session.runner.log)
        styles = {"warn": ink.warn, "error": ink.bad}
        rows = [row for entry in log for row in wrap(width, (entry.text, styles.get(entry.level, ink.text)))]
        return rows or [line(("Nothing has been logged.", ink.muted))]
