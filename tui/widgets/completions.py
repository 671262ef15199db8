"""The list of what a slash command could go on with."""

from typing import NamedTuple

from tokenglass.tui.lines import Line, cells, fit, line, styled
from tokenglass.tui.widgets.canvas import Canvas

_ROWS = 8


class Completion(NamedTuple):
    text: str  # the whole input, once this is taken
    label: str
    help: str = ""


class Completions(Canvas):
    options: list[Completion] = []
    index = 0
    moved = False  # the user chose a row, rather than being offered the first

    def offer(self, options: list[Completion]) -> None:
        if options != self.options:
            self.options, self.index, self.moved = options, 0, False
            self.display = bool(options)
            self.styles.height = min(_ROWS, len(options))
            self.redraw()

    def step(self, step: int) -> None:
        self.index, self.moved = (self.index + step) % len(self.options), True
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        ink, rows = self.ink, []
        column = min(width * 2 // 3, max((cells(line(option.label)) for option in self.options), default=0) + 3)
        top = max(0, self.index - height + 1)
        for index, option in enumerate(self.options[top : top + height], top):
            chosen = index == self.index
            row = line((" › " if chosen else "   ", ink.accent))
            row += fit(line((option.label, ink.title if chosen else ink.text)), column) + line((option.help, ink.muted))
            rows.append(styled(fit(row, width), ink.chip) if chosen else fit(row, width))
        return rows
