"""A text that streams in, laid out line by line."""

from collections.abc import Callable, Sequence

from tokenglass.tui.lines import Line


class GrowingText:
    """Keeps the rows of the whole lines for as long as the text only grows, so that a frame costs only its new ones."""

    def __init__(self, lay_out: Callable[[str], Sequence[Line]]) -> None:
        self._lay_out = lay_out
        self._whole_lines = ""
        self._rows: list[Line] = []

    def rows(self, text: str) -> list[Line]:
        if not text.startswith(self._whole_lines):
            self._whole_lines = ""
            self._rows = []
        *new_lines, last_line = text[len(self._whole_lines) :].split("\n")
        for new_line in new_lines:
            self._rows += self._lay_out(new_line)
        self._whole_lines = text[: len(text) - len(last_line)]
        return [*self._rows, *self._lay_out(last_line)]
