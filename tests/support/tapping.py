"""A tap in this process."""

from contextlib import contextmanager
from functools import partial
from queue import Queue

from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings


@contextmanager
def tapped(url):
    """Runs a tap in front of `url`. It has `next()`, which waits for the summary of the next exchange."""
    finished = Queue()
    with Tap(Settings(url=url), port=0, listener=finished.put) as tap:
        tap.finished = finished
        tap.next = partial(finished.get, timeout=60)
        yield tap
