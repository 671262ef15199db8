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

    from tokenglass.engine.events import Event


def say(message: str) -> None:
    print(visible(message), file=sys.stderr, flush=True)


def print_json(value: Any, fields: Callable[[Any], Any] = vars) -> None:
    """ASCII only, so that no text inside can drive a terminal. Dataclasses become objects."""
    print(json.dumps(value, default=fields, indent=2 if sys.stdout.isatty() else None), flush=True)


def chart_width() -> int:
    return min(100, shutil.get_terminal_size().columns)


def show(*renderables: "RenderableType") -> None:
    """Print with rich. Markup is off; outside text must still pass through `visible` or `one_line`."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 140)
    with console.capture() as captured:  # rich's own printing exits with 1 on a closed pipe, and pads every line
        for renderable in renderables:
            console.print(renderable)
    print("\n".join(line.rstrip(" ") for line in captured.get().split("\n")), end="", flush=True)


class Status(AbstractContextManager["Status"]):
    """A listener that shows notices and progress: one live line on a terminal, otherwise a line per slow step."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        from tokenglass.engine.system.estimate import Estimate

        self._estimate = Estimate()
        self._shown, self._told = False, set[str]()

    def __call__(self, event: "Event") -> None:
        from tokenglass.engine.events import Notice, Progress

        if isinstance(event, Progress):
            self.progress(event.label, event.done, event.total)
        elif isinstance(event, Notice) and event.text not in self._told:
            self._told.add(event.text)
            self.clear()
            say(f"note: {event.text}")

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        from tokenglass.engine.events import Progress

        self._estimate.take(step := Progress(label, done, total))
        elapsed, line = self._estimate.elapsed, label
        if total:
            filled = min(20, 20 * done // total)
            line += f"  {'━' * filled}{'┄' * (20 - filled)} {done / total:4.0%}"
            line = f"{line}  {self._estimate.words(step)}".rstrip()
        if self._live:
            print(f"\r{one_line(line, shutil.get_terminal_size().columns - 1)}\x1b[K", end="", file=sys.stderr)
            self._shown = True
        elif elapsed > 1 and (told := f"{label} {4 * done // total if total else ''}") not in self._told:
            self._told.add(told)
            say(line)

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = False

    def __exit__(self, *_: object) -> None:
        self.clear()


@contextmanager
def first_interrupt(action: Callable[[], None], end: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """Ctrl+C calls `action`, and a second one interrupts. SIGTERM and SIGHUP call `end` too. The list notes them."""
    seen: list[int] = []

    def handle(number: int, _: object) -> None:
        seen.append(number)
        action()
        if number == signal.SIGINT:
            signal.signal(number, before[number])
        else:
            end()

    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    heeded = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    before: dict[int, Any] = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
