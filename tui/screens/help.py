"""The keys and commands."""

from collections.abc import Iterable

from textual.binding import Binding

from tokenglass.tui.lines import Line, fit, hang, line, rule, wrap
from tokenglass.tui.screens.page import Page
from tokenglass.tui.session import Session

_WRITING = (
    ("Enter", "Send"),
    ("Ctrl+J", "New line; Shift+Enter too, in some terminals"),
    ("Esc  Ctrl+C", "Stop the reply; again to end a stuck engine"),
    ("↑ ↓", "Recall what you typed earlier"),
    ("PgUp PgDn", "Scroll; the view then holds its place"),
    ("Tab", "Complete a command, or go to the messages"),
    ("Ctrl+P", "Open the command palette"),
    ("//", "Start a message with a slash"),
)
_SELECTING = (
    ("↑ ↓  Home End", "Select a message"),
    ("Shift+↑ ↓", "Scroll by a line"),
    ("Letters", "Run the commands listed here, on that message"),
    ("Esc  Tab", "Back to the input"),
)
_TWO_COLUMNS = 150


class Help(Page[None]):
    BINDINGS = [Binding("f1", "close")]
    heading = "Keys and commands"

    def __init__(self, session: Session, commands: dict[str, list[tuple[str, str, str]]]) -> None:
        super().__init__(session)
        self._commands = commands  # by group: keys, usage and help

    def _section(self, title: str, items: Iterable[tuple[Line, str]], width: int) -> list[Line]:
        rows = [rule(title, width, self.ink)]
        for keys, text in items:
            rows += hang(fit(keys, 31), wrap(width - 31, text))
        return [*rows, ()]

    def rows(self, width: int) -> list[Line]:
        ink, column = self.ink, width // 2 - 2 if width >= _TWO_COLUMNS else width
        sections = [
            self._section(title, ((line((keys, ink.accent)), text) for keys, text in items), column)
            for title, items in (("While writing", _WRITING), ("Among the messages, after Tab", _SELECTING))
        ]
        for title, group in self._commands.items():
            items = ((line((f"{keys:<10}", ink.accent), (f"/{usage}", ink.user)), text) for keys, usage, text in group)
            sections.append(self._section(title, items, column))
        left, right = ([row for section in half for row in section] for half in (sections[:4], sections[4:]))
        if column == width:
            return left + right
        return [fit(row, column + 4) + (right[at] if at < len(right) else ()) for at, row in enumerate(left)]
