"""The list of what a slash command could go on with."""

from typing import NamedTuple

from tokenglass.tui.lines import Line, fit, line, styled, width_of
from tokenglass.tui.widgets.canvas import Canvas

_MAX_ROWS = 8
_LABEL_GAP = 3  # cells between the longest label and the help


class Completion(NamedTuple):
    text: str  # the whole input, once this is taken
    label: str
    help: str = ""

    @property
    def is_partial(self) -> bool:
        """Whether it leaves more to type: an argument, or a file in a folder."""
        return self.text.endswith((" ", "/"))


class Completions(Canvas):
    """The options above the input, with one highlighted. It is hidden while there are none."""

    options: list[Completion] = []
    index = 0
    moved = False  # the user chose a row, rather than being offered the first

    @property
    def current(self) -> Completion:
        return self.options[self.index]

    def offer(self, options: list[Completion]) -> None:
        """Show these options. If they are the ones on show, the highlight stays where it is."""
        if options == self.options:
            return
        self.options = options
        self.index = 0
        self.moved = False
        self.display = bool(options)
        self.styles.height = min(_MAX_ROWS, len(options))
        self.redraw()

    def move(self, step: int) -> None:
        self.index = (self.index + step) % len(self.options)
        self.moved = True
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        """The options down to the highlighted one at least, with their help in a second column."""
        colours = self.colours
        longest_label = max((width_of(line(option.label)) for option in self.options), default=0)
        label_width = min(width * 2 // 3, longest_label + _LABEL_GAP)
        top = max(0, self.index - height + 1)
        rows = []
        for index, option in enumerate(self.options[top : top + height], start=top):
            is_current = index == self.index
            pointer = line((" › " if is_current else "   ", colours.accent))
            label = line((option.label, colours.title if is_current else colours.text))
            row = fit(pointer + fit(label, label_width) + line((option.help, colours.muted)), width)
            rows.append(styled(row, colours.highlight) if is_current else row)
        return rows
