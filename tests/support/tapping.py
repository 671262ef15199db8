"""A tap in this process."""

from contextlib import contextmanager
from queue import Queue

from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings


@contextmanager
def tapped(url):
    """The tap has `next()`, which waits for the summary of the next exchange."""
    finished = Queue()
    with Tap(Settings(url=url), 0, listener=finished.put) as tap:
        tap.finished, tap.next = finished, lambda: finished.get(timeout=60)
        yield tap
