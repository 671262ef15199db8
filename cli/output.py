"""Data to stdout; progress and messages to stderr."""

import json
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from tokenglass.configs import one_line, visible

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tokenglass.engine.events import Event, Progress


_WIDEST_CHART = 100
_WIDTH_IN_A_PIPE = 140
_BAR_CELLS = 20
_SLOW_STEP = 1.0  # seconds before a step's progress is written to a log
_LOG_LINES_PER_STEP = 4
_ERASE_TO_END = "\x1b[K"


def say(message: str) -> None:
    """Print a message to stderr, with its control characters made visible."""
    print(visible(message), file=sys.stderr, flush=True)


def print_json(value: Any, fields: Callable[[Any], Any] = vars) -> None:
    """Print JSON, with dataclasses as objects. It is ASCII only, so that no text inside can drive a terminal."""
    print(json.dumps(value, default=fields, indent=2 if sys.stdout.isatty() else None), flush=True)


def chart_width() -> int:
    return min(_WIDEST_CHART, shutil.get_terminal_size().columns)


def page_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_IN_A_PIPE


def show(*renderables: "RenderableType") -> None:
    """Print with rich. Markup is off; outside text must still pass through `visible` or `one_line`."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False, width=page_width())
    with console.capture() as captured:  # rich's own printing exits with 1 on a closed pipe, and pads every line
        for renderable in renderables:
            console.print(renderable)
    lines = [line.rstrip(" ") for line in captured.get().split("\n")]
    print("\n".join(lines), end="", flush=True)


class Status(AbstractContextManager["Status"]):
    """A listener that shows notices and progress: one live line on a terminal, otherwise a line per slow step."""

    def __init__(self) -> None:
        from tokenglass.engine.system.step_timer import StepTimer

        self._on_terminal = sys.stderr.isatty()
        self._step_timer = StepTimer()
        self._live_line_shown = False
        self._notices_shown: set[str] = set()
        self._logged: set[tuple[str, int | None]] = set()

    def __call__(self, event: "Event") -> None:
        from tokenglass.engine.events import Notice, Progress

        if isinstance(event, Progress):
            self._show_progress(event)
        elif isinstance(event, Notice) and event.text not in self._notices_shown:
            self._notices_shown.add(event.text)
            self.clear()
            say(f"note: {event.text}")

    def _show_progress(self, progress: "Progress") -> None:
        """Redraw the live line or, without a terminal, log each quarter of a slow step."""
        self._step_timer.update(progress)
        line = self._progress_line(progress)
        if self._on_terminal:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{one_line(line, width)}{_ERASE_TO_END}", end="", file=sys.stderr)
            self._live_line_shown = True
            return
        quarter = _LOG_LINES_PER_STEP * progress.done // progress.total if progress.total else None
        if self._step_timer.elapsed > _SLOW_STEP and (progress.label, quarter) not in self._logged:
            self._logged.add((progress.label, quarter))
            say(line)

    def _progress_line(self, progress: "Progress") -> str:
        if not progress.total:
            return progress.label
        filled = min(_BAR_CELLS, _BAR_CELLS * progress.done // progress.total)
        bar = ("━" * filled).ljust(_BAR_CELLS, "┄")
        share = progress.done / progress.total
        return f"{progress.label}  {bar} {share:4.0%}  {self._step_timer.time_left(progress)}".rstrip()

    def clear(self) -> None:
        """Erase the live line, so that other output can take its place."""
        if self._live_line_shown:
            print(f"\r{_ERASE_TO_END}", end="", file=sys.stderr, flush=True)
            self._live_line_shown = False

    def __exit__(self, *_: object) -> None:
        self.clear()


@contextmanager
def first_interrupt(action: Callable[[], None], end: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """Make the first Ctrl+C call `action`, and only a second one interrupt. Yields the signals that have come.

    SIGTERM and SIGHUP call `action` and then `end`.
    """
    received: list[int] = []
    earlier_handlers: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        received.append(number)
        action()
        if number == signal.SIGINT:
            signal.signal(number, earlier_handlers[number])
        else:
            end()

    earlier_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, handle)
    for known in signal.Signals:  # Windows has no SIGHUP, and nohup ignores it
        if known.name in ("SIGTERM", "SIGHUP") and signal.getsignal(known) != signal.SIG_IGN:
            earlier_handlers[known] = signal.signal(known, handle)
    try:
        yield received
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
