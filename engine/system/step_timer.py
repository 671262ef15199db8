"""How long the step that is in progress has left."""

import time

from tokenglass.engine.events import Progress

# An estimate waits until it has seen the step for this long, and do this share of its work.
_MIN_SECONDS = 1
_MIN_PERCENT = 2


class StepTimer:
    """Extrapolates from the pace of a step since its first `Progress` event."""

    def __init__(self) -> None:
        self._label = ""
        self._start_time = 0.0
        self._done_at_start = 0

    def update(self, progress: Progress) -> None:
        """Note an event. One with another label, or with less done than the first had, starts a new step."""
        if progress.label != self._label or progress.done < self._done_at_start:
            self._label = progress.label
            self._start_time = time.monotonic()
            self._done_at_start = progress.done

    @property
    def elapsed(self) -> float:
        """Seconds since the step started."""
        return time.monotonic() - self._start_time

    def time_left(self, progress: Progress) -> str:
        """The time left, such as "about 12 s left". It is empty until there is enough to go by."""
        elapsed = self.elapsed
        done_since_start = progress.done - self._done_at_start
        if elapsed < _MIN_SECONDS or not progress.total or done_since_start <= progress.total * _MIN_PERCENT // 100:
            return ""
        remaining = progress.total - progress.done
        return f"about {elapsed * remaining / done_since_start:.0f} s left"
