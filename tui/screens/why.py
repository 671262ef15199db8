"""Why a reply came out as it did."""

from tokenglass.diagnostics import why
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Backend, Listener
from tokenglass.engine.conversations.tree import Entry
from tokenglass.tui.lines import Line, line, rendered, wrap
from tokenglass.tui.screens.inquiry import Inquiry
from tokenglass.tui.session import Session


class Why(Inquiry):
    KEYS = ("↑↓", "scroll"), ("Esc", "stop, or back")
    heading = "Why"

    def __init__(self, session: Session, entry: Entry, original: str | None = None) -> None:
        super().__init__(session)
        self._entry, self._original = entry, original
        self._explanation: why.Explanation | None = None

    def subheading(self) -> Line:
        return line((" ".join(self._entry.content[:200].split()), self.ink.muted))

    def work(self, backend: Backend, listener: Listener) -> None:
        self._explanation = why.explain(backend, self.session.recording_of(self._entry), listener, None, self._original)

    def report(self, width: int) -> list[Line]:
        if self._explanation:
            return rendered(why_report.render(self._explanation, width), width)
        waiting = "Replaying this reply's tokens against the reference configuration."
        return list(wrap(width, (waiting, self.ink.muted))) if self.running else []
