"""The doctor's checks, as they finish."""

from collections import Counter
from pathlib import Path

from textual.binding import Binding

from tokenglass.configs import write_text
from tokenglass.diagnostics.doctor import report, runner
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine import Backend, Listener, Settings
from tokenglass.tui.lines import Line, line, rendered, wrap
from tokenglass.tui.screens.inquiry import Inquiry
from tokenglass.tui.session import Session


class Doctor(Inquiry):
    BINDINGS = [Binding("y", "copy")]
    KEYS = ("↑↓", "scroll"), ("y", "copy as Markdown"), ("Esc", "stop, or back")
    heading = "Doctor"
    follow = True

    def __init__(
        self,
        session: Session,
        only: list[str],
        quick: bool,
        original: str | None = None,
        settings: Settings | None = None,
        files: dict[str, str] | None = None,
    ) -> None:
        """`files` are those of --tokenizer, --reference and --report."""
        super().__init__(session)
        self._settings = self.settings = settings or session.settings
        self._files = files or {}
        self._only, self._quick, self._original = only, quick, original
        self._results: list[Result] = []

    def subheading(self) -> Line:
        ink, counts = self.ink, Counter(result.status for result in list(self._results))
        styles = {"fail": ink.bad, "warn": ink.warn, "pass": ink.good, "skip": ink.muted}
        return line(*((f"{count} {status}  ", styles[status]) for status, count in sorted(counts.items())))

    def work(self, backend: Backend, listener: Listener) -> None:
        tokenizer, reference, settings = self._files.get("tokenizer"), self._files.get("reference"), self._settings
        given = {"tokenizer": tokenizer, "reference": reference, "original": self._original}
        for result in runner.examine(backend, settings, self._only, self._quick, listener, **given, ids=None):
            self._results.append(result)
            self.call_later(self.redraw)
        if name := self._files.get("report"):
            write_text(Path(name).expanduser(), report.markdown(self._results, settings))

    def report(self, width: int) -> list[Line]:
        results = list(self._results)
        bases = [
            row for text in report.bases(results) * (not self.running) for row in wrap(width, (text, self.ink.muted))
        ]
        return [*rendered(report.table(results), width), *bases] if results else []

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(report.markdown(list(self._results), self._settings))
        self.notify("Copied the report.")
