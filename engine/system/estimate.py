"""How long the step that is in progress has left."""

import time

from tokenglass.engine.events import Progress


class Estimate:
    def __init__(self) -> None:
        self._label, self._began, self._first = "", 0.0, 0

    def take(self, progress: Progress) -> None:
        if progress.label != self._label or progress.done < self._first:
            self._label, self._began, self._first = progress.label, time.monotonic(), progress.done

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def words(self, progress: Progress) -> str:
        """Empty until there is enough to tell."""
        if self.elapsed < 1 or not progress.total or progress.done <= self._first + progress.total // 50:
            return ""
        return f"about {self.elapsed * (progress.total - progress.done) / (progress.done - self._first):.0f} s left"
