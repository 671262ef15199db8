"""Choosing one of a reply's code blocks."""

from tokenglass.tui.formatting import counted
from tokenglass.tui.lines import BLANK, Line, line, spread
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session

_PREVIEW_CHARACTERS = 400


class CodePicker(Picker[str]):
    """Lists each block by its first line, and shows the lines after that under the list."""

    KEY_HINTS = [("↑↓", "choose"), ("Enter", "copy"), ("Esc", "back")]
    heading = "Copy a code block"

    def __init__(self, session: Session, blocks: list[str]) -> None:
        super().__init__(session)
        self._blocks = blocks

    async def find(self, query: str) -> list[str]:
        return [block for block in self._blocks if query.casefold() in block.casefold()]

    def label(self, block: str, width: int) -> Line:
        source_lines = block.splitlines()
        first_line = line(source_lines[0]) if source_lines else BLANK
        length = line((counted(len(source_lines), "line"), self.colours.muted))
        return spread(first_line, length, width)

    def describe(self, block: str) -> str:
        _, _, after_first_line = block[:_PREVIEW_CHARACTERS].partition("\n")
        return after_first_line
