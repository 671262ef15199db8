"""The page that lists the keys and commands."""

from itertools import chain
from typing import NamedTuple

from textual.binding import Binding

from tokenglass.tui.lines import BLANK, Line, fit, hanging_indent, line, section_title, side_by_side, wrap
from tokenglass.tui.screens.page import Page
from tokenglass.tui.session import Session

_KEYS_WITHOUT_COMMANDS = {
    "While writing": (
        ("Enter", "Send"),
        ("Ctrl+J", "New line; Shift+Enter too, in some terminals"),
        ("Esc  Ctrl+C", "Stop the reply; again to end a stuck engine"),
        ("↑ ↓", "Recall what you typed earlier"),
        ("PgUp PgDn", "Scroll; the view then holds its place"),
        ("Tab", "Complete a command, or go to the messages"),
        ("Ctrl+P", "Open the command palette"),
        ("//", "Start a message with a slash"),
    ),
    "Among the messages, after Tab": (
        ("↑ ↓  Home End", "Select a message"),
        ("Shift+↑ ↓", "Scroll by a line"),
        ("Letters", "Run the commands listed here, on that message"),
        ("Esc  Tab", "Back to the input"),
    ),
}
_TWO_COLUMNS_FROM_WIDTH = 150
_SECTIONS_IN_LEFT_COLUMN = 4
_COLUMN_GAP = 4
_KEYS_WIDTH = 35  # for a command's keys and usage, before its help


class CommandHelp(NamedTuple):
    keys: str
    usage: str
    help: str


class HelpPage(Page[None]):
    BINDINGS = [Binding("f1", "close")]
    heading = "Keys and commands"

    def __init__(self, session: Session, command_groups: dict[str, list[CommandHelp]]) -> None:
        super().__init__(session)
        self._command_groups = command_groups

    def rows(self, width: int) -> list[Line]:
        """The sections one under another, in two columns if the page is wide."""
        if width < _TWO_COLUMNS_FROM_WIDTH:
            return list(chain.from_iterable(self._sections(width)))
        column_width = (width - _COLUMN_GAP) // 2
        sections = self._sections(column_width)
        left = chain.from_iterable(sections[:_SECTIONS_IN_LEFT_COLUMN])
        right = chain.from_iterable(sections[_SECTIONS_IN_LEFT_COLUMN:])
        return side_by_side(left, right, column_width + _COLUMN_GAP)

    def _sections(self, width: int) -> list[list[Line]]:
        """The rows of each section: those of the plain keys, and then those of the commands."""
        colours = self.colours
        sections = []
        for title, keys_with_help in _KEYS_WITHOUT_COMMANDS.items():
            rows = [section_title(title, width, colours)]
            for keys, help in keys_with_help:
                rows += _item_rows(line((keys, colours.accent)), help, width)
            sections.append([*rows, BLANK])
        for title, commands in self._command_groups.items():
            rows = [section_title(title, width, colours)]
            for command in commands:
                keys_and_usage = line((f"{command.keys:<10}", colours.accent), (f"/{command.usage}", colours.user))
                rows += _item_rows(keys_and_usage, command.help, width)
            sections.append([*rows, BLANK])
        return sections


def _item_rows(keys: Line, help: str, width: int) -> list[Line]:
    return hanging_indent(fit(keys, _KEYS_WIDTH), wrap(width - _KEYS_WIDTH, help))
