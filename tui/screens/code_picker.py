"""Choosing one of a reply's code blocks."""

from tokenglass.tui.lines import Line, counted, line, spread
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session


class CodePicker(Picker[str]):
    KEYS = ("↑↓", "choose"), ("Enter", "copy"), ("Esc", "back")
    heading = "Copy a code block"

    def __init__(self, session: Session, blocks: list[str]) -> None:
        super().__init__(session)
        self._blocks = blocks

    async def find(self, words: str) -> list[str]:
        return [block for block in self._blocks if words.casefold() in block.casefold()]

    def label(self, item: str, width: int) -> Line:
        rows = item.splitlines()
        return spread(line(*rows[:1]), line((counted(len(rows), "line"), self.ink.muted)), width)

    def describe(self, item: str) -> str:
        return item[:400].partition("\n")[2]
