"""Why a reply came out as it did."""

from textual.binding import Binding

from tokenglass.diagnostics import why
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces import bug_report
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Backend, Listener
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.lines import Line, line, rendered, wrap
from tokenglass.tui.screens.inquiry import Inquiry
from tokenglass.tui.session import Session


class Why(Inquiry):
    BINDINGS = [Binding("y", "copy")]
    KEYS = ("↑↓", "scroll"), ("y", "copy a report"), ("Esc", "stop, or back")
    heading = "Why"

    def __init__(self, session: Session, entry: Entry | Recording, original: str | None = None) -> None:
        super().__init__(session)
        self._entry, self._original = entry, original
        self._explanation: why.Explanation | None = None
        self._report = ""

    def subheading(self) -> Line:
        text = self._entry.content if isinstance(self._entry, Entry) else self._entry.text
        return line((" ".join(text[:200].split()), self.ink.muted))

    def work(self, backend: Backend, listener: Listener) -> None:
        recording = self.session.recording_of(self._entry) if isinstance(self._entry, Entry) else self._entry
        self._explanation = why.explain(backend, recording, listener, None, self._original)
        self._report = bug_report.smallest(recording)
        self.call_later(self._keep, self._explanation)

    def _keep(self, found: why.Explanation) -> None:
        if isinstance(entry := self._entry, Entry):
            entry.details = entry.details | {"verdict": {"verdict": found.verdict, "summary": found.summary}}
            self.session.save(entry)

    def report(self, width: int) -> list[Line]:
        if self._explanation:
            return rendered(why_report.render(self._explanation, width), width)
        waiting = "Running this reply again, with one thing changed at a time."
        return list(wrap(width, (waiting, self.ink.muted))) if self.running else []

    def action_copy(self) -> None:
        if self._report:
            self.app.copy_to_clipboard(self._report)
        self.notify("Copied the report." if self._report else "There is no verdict yet.")
