"""The page that explains the tap's keys and columns."""

from textual.binding import Binding

from tokenglass.tui.lines import BLANK, Line, fit, hanging_indent, line, section_title, wrap
from tokenglass.tui.screens.page import Page

_NAME_WIDTH = 16
_SECTIONS = {
    "Keys": (
        ("↑ ↓  PgUp PgDn", "Select an exchange. Home and End go to the ends; at the end, the list follows."),
        ("Enter", "Open it: its reply, findings, messages, tools, request and raw chunks"),
        ("w", "Ask why. This sends the request to the server again."),
        ("/", "Search the last messages, replies, calls, models and findings"),
        ("f", "Show only the exchanges with a fault"),
        ("Esc", "Show all exchanges again"),
        ("q", "Quit, which ends the tap"),
    ),
    "Columns": (
        ("first, total", "The time to the first token, and to the end. A wide window has more columns."),
        ("prompt, reply", "Tokens, as the server counts them. – means that it does not tell."),
        ("cached", "Tokens of the prompt that the server reused. ≠ marks a miss, explained under the table."),
        ("ctx", "How much of the server's context the prompt and the reply fill"),
        ("result", "The kinds of finding, → the tools that were called, or how the server ended the reply"),
    ),
    "The top line": (
        ("on prompts", "The time that prompts took: by the server's clock, or else to the first token"),
        ("cached", "The share of prompt tokens that were reused, where the server tells"),
        ("faults", "Exchanges with a finding or an error"),
    ),
}


class TapHelpPage(Page[None]):
    BINDINGS = [Binding("question_mark,f1", "close")]
    heading = "The tap's keys and columns"

    def rows(self, width: int) -> list[Line]:
        rows = []
        for title, items in _SECTIONS.items():
            rows.append(section_title(title, width, self.colours))
            for name, meaning in items:
                marker = fit(line((name, self.colours.accent)), _NAME_WIDTH)
                rows += hanging_indent(marker, wrap(width - _NAME_WIDTH, meaning))
            rows.append(BLANK)
        return rows
