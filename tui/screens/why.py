"""Why a reply came out as it did."""

from pathlib import Path

from tokenglass.diagnostics import traces, why
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Backend, InputError, Listener
from tokenglass.engine.conversations.tree import Entry
from tokenglass.tui.lines import Line, line, rendered, wrap
from tokenglass.tui.screens.inquiry import Inquiry
from tokenglass.tui.session import Session


class Why(Inquiry):
    KEYS = ("↑↓", "scroll"), ("Esc", "stop, or back")
    heading = "Why"

    def __init__(self, session: Session, entry: Entry) -> None:
        super().__init__(session)
        self._entry = entry
        self._explanation: why.Explanation | None = None

    def subheading(self) -> Line:
        return line((" ".join(self._entry.content[:200].split()), self.ink.muted))

    def work(self, backend: Backend, listener: Listener) -> None:
        recording = self.session.recording if self._entry is self.session.recorded else None
        if backend.remote:
            raise InputError("an endpoint's reply cannot be replayed; /doctor checks the server")
        if not recording:
            if not (trace := self._entry.details.get("trace")) or not Path(trace).exists():
                raise InputError("this reply has no trace: tracing was off, or newer traces have taken its room")
            recording = traces.load(Path(trace))
        self._explanation = why.explain(backend, recording, listener=listener)

    def report(self, width: int) -> list[Line]:
        if self._explanation:
            return rendered(why_report.render(self._explanation, width), width)
        waiting = "Replaying this reply's tokens against the reference configuration."
        return list(wrap(width, (waiting, self.ink.muted))) if self.running else []
