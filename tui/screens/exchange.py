"""One exchange of the tap: its reply, its messages, its tools, its request and its raw chunks."""

import json
from collections.abc import Sequence

from textual.binding import Binding

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import bug_report
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.lines import BLANK, Line, line, wrap
from tokenglass.tui.message_lines import DisplayState, MessageLines
from tokenglass.tui.screens.page import Page, Pager
from tokenglass.tui.screens.why import WhyPage
from tokenglass.tui.session import Session

_MAX_TAB_CHARACTERS = 200_000  # the trace has the rest


class ExchangePage(Page[None]):
    BINDINGS = [
        Binding("right,l,tab", "switch_tab(1)", priority=True),
        Binding("left,h,shift+tab", "switch_tab(-1)", priority=True),
        Binding("w", "why"),
        Binding("y", "copy"),
    ]
    KEY_HINTS = [("←→", "tabs"), ("↑↓", "scroll"), ("w", "why"), ("y", "copy a report"), ("Esc", "back")]
    heading = "Exchange"

    def __init__(self, session: Session, recording: Recording, notices: Sequence[str]) -> None:
        """`notices` are the tap's, some of which no trace keeps."""
        super().__init__(session)
        self._notices = [notice for notice in notices if notice not in recording.notices]
        self._recording = recording
        self._exchange = recording.prompt.exchange if recording.prompt else None
        self._tabs = [
            ("reply", self._reply_tab),
            ("messages", self._messages_tab),
            ("tools", self._tools_tab),
            ("request", self._request_tab),
            ("raw chunks", self._chunks_tab),
        ]
        self._tab_index = 0

    def subheading(self) -> Line:
        colours = self.colours
        row = BLANK
        for index, (name, _) in enumerate(self._tabs):
            style = colours.highlight + colours.strong if index == self._tab_index else colours.muted
            row += line((f" {name} ", style))
        return row

    def rows(self, width: int) -> Sequence[Line]:
        _, tab_rows = self._tabs[self._tab_index]
        return tab_rows(width)

    def _reply_tab(self, width: int) -> list[Line]:
        recording = self._recording
        entry = Entry("assistant", "")
        entry.take(recording, recording.request.settings, recording.findings, trace=None)
        rows = self._message_rows(entry, width)
        for notice in self._notices:
            rows += wrap(width, (f"· {notice}", self.colours.muted))
        return rows

    def _messages_tab(self, width: int) -> list[Line]:
        rows = []
        for message in self._recording.request.messages:
            rows += self._message_rows(Entry(message.role, message.content, given=message.parts), width)
        return rows

    def _tools_tab(self, width: int) -> list[Line]:
        tools = json.loads(self._recording.request.settings.tools or "[]")
        text = _indented_json(tools) if tools else ""
        return self._text_rows(text, width)

    def _request_tab(self, width: int) -> list[Line]:
        body = self._exchange.body if self._exchange else None
        return self._text_rows(_indented_json(body), width)

    def _chunks_tab(self, width: int) -> list[Line]:
        chunks = self._exchange.chunks if self._exchange else []
        text = "\n".join(f"{time:7.0f} ms  {chunk}" for time, chunk in chunks)
        return self._text_rows(text, width)

    def _message_rows(self, entry: Entry, width: int) -> list[Line]:
        rows = MessageLines(entry, width, self.colours).rows(DisplayState(unfolded=True))
        return [*rows, BLANK]

    def _text_rows(self, text: str, width: int) -> list[Line]:
        """Plain text, with a remark in its place if it is empty, or after it if it had to be cut."""
        if not text:
            return [line(("None.", self.colours.muted))]
        rows: list[Line] = []
        for source_line in text[:_MAX_TAB_CHARACTERS].split("\n"):
            rows += wrap(width, source_line)
        remark = "The rest is in the trace." if len(text) > _MAX_TAB_CHARACTERS else ""
        rows.append(line((remark, self.colours.muted)))
        return rows

    def action_switch_tab(self, step: int) -> None:
        self._tab_index = (self._tab_index + step) % len(self._tabs)
        self.query_one(Pager).scroll_home(animate=False)
        self.redraw()

    def action_why(self) -> None:
        self.app.push_screen(WhyPage(self.session, self._recording))

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(bug_report.whole(self._recording))
        self.notify("Copied the report.")


def _indented_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
