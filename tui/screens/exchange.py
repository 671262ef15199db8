"""One exchange of the tap: its reply, its messages, its tools and its raw chunks."""

import json
from collections.abc import Iterator, Sequence

from textual.binding import Binding

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import bug_report
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.lines import Line, line, wrap
from tokenglass.tui.message_lines import Look, MessageLines
from tokenglass.tui.screens.page import Page, Pager
from tokenglass.tui.screens.why import Why
from tokenglass.tui.session import Session

_TABS = ("reply", "messages", "tools", "request", "raw chunks")
_MOST = 200_000  # characters that a tab lays out; the trace has the rest


class ExchangeView(Page[None]):
    BINDINGS = [
        Binding("right,l,tab", "turn(1)", priority=True),
        Binding("left,h,shift+tab", "turn(-1)", priority=True),
    ]
    BINDINGS += [Binding("w", "why"), Binding("y", "copy")]
    KEYS = ("←→", "tabs"), ("↑↓", "scroll"), ("w", "why"), ("y", "copy a report"), ("Esc", "back")
    heading = "Exchange"

    def __init__(self, session: Session, recording: Recording) -> None:
        super().__init__(session)
        self._recording, self._tab = recording, 0

    def subheading(self) -> Line:
        ink = self.ink
        return line(
            *((f" {name} ", ink.chip + ink.strong if at == self._tab else ink.muted) for at, name in enumerate(_TABS))
        )

    def rows(self, width: int) -> Sequence[Line]:
        recording, ink = self._recording, self.ink
        exchange, request = recording.prompt.exchange if recording.prompt else None, recording.request
        if self._tab == 0:
            (entry := Entry("assistant", "")).take(recording, request.settings, recording.findings, None)
            return [*self._entries([entry], width)]
        if self._tab == 1:
            return [*self._entries([Entry(m.role, m.content, given=m.parts) for m in request.messages], width)]
        if self._tab == 2:
            text = json.dumps(json.loads(request.settings.tools or "[]"), indent=2, ensure_ascii=False)
        elif self._tab == 3:
            text = json.dumps(exchange and exchange.body, indent=2, ensure_ascii=False)
        else:
            text = "\n".join(f"{time:7.0f} ms  {chunk}" for time, chunk in exchange.chunks) if exchange else ""
        rows = [row for each in text[:_MOST].split("\n") for row in wrap(width, each)] if text.strip("[]") else []
        rest = "None." if not rows else "The rest is in the trace." if text[_MOST:] else ""
        return [*rows, line((rest, ink.muted))]

    def _entries(self, entries: list[Entry], width: int) -> Iterator[Line]:
        for entry in entries:
            yield from (*MessageLines(entry, width, self.ink).rows(Look(False, True, False, (1, 1))), ())

    def action_turn(self, step: int) -> None:
        self._tab = (self._tab + step) % len(_TABS)
        self.query_one(Pager).scroll_home(animate=False)
        self.redraw()

    def action_why(self) -> None:
        self.app.push_screen(Why(self.session, self._recording))

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(bug_report.whole(self._recording))
        self.notify("Copied the report.")
