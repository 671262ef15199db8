"""The doctor's checks, as they finish."""

from collections import Counter

from textual.binding import Binding

from tokenglass.diagnostics.doctor import report, runner
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine import Backend, Listener
from tokenglass.tui.lines import Line, line, rendered, wrap
from tokenglass.tui.screens.inquiry import Inquiry
from tokenglass.tui.session import Session


class Doctor(Inquiry):
    BINDINGS = [Binding("y", "copy")]
    KEYS = ("↑↓", "scroll"), ("y", "copy as Markdown"), ("Esc", "stop, or back")
    heading = "Doctor"
    follow = True

    def __init__(self, session: Session, only: list[str], quick: bool, original: str | None = None) -> None:
        super().__init__(session)
        self._only, self._quick, self._original = only, quick, original
        self._results: list[Result] = []

    def subheading(self) -> Line:
        ink, counts = self.ink, Counter(result.status for result in list(self._results))
        styles = {"fail": ink.bad, "warn": ink.warn, "pass": ink.good, "skip": ink.muted}
        return line(*((f"{count} {status}  ", styles[status]) for status, count in sorted(counts.items())))

    def work(self, backend: Backend, listener: Listener) -> None:
        for result in runner.examine(
            backend, self.session.settings, self._only, self._quick, listener, original=self._original
        ):
            self._results.append(result)
            self.call_later(self.redraw)

    def report(self, width: int) -> list[Line]:
        results = list(self._results)
        bases = [
            row for text in report.bases(results) * (not self.running) for row in wrap(width, (text, self.ink.muted))
        ]
        return [*rendered(report.table(results), width), *bases] if results else []

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(report.markdown(list(self._results), self.session.settings))
        self.notify("Copied the report.")
