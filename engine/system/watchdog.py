"""A time limit that holds even inside one long C call, by ending the worker process.

The worker writes a note to stderr before each limited step. If faulthandler then ends it, the parent reads the last
note to say what ran out of time.
"""

import faulthandler
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NOTE_PREFIX = "time limit: "
_FAULTHANDLER_TIMEOUT = re.compile(r"Timeout \([\d:]+\)!")
armed = False  # only the worker may be ended this way, so it sets this


@contextmanager
def time_limit(seconds: int, what: str) -> Iterator[None]:
    """End the process if the block runs for longer than `seconds`. Outside the worker, this does nothing."""
    if not armed:
        yield
        return
    print(f"{_NOTE_PREFIX}{what} ran for more than {seconds} s", file=sys.stderr, flush=True)
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def is_note(line: str) -> bool:
    """Whether `time_limit` wrote this line of the worker's stderr."""
    return line.startswith(_NOTE_PREFIX)


def expired(stderr: list[str]) -> str | None:
    """What ran out of time, if that is why a worker with this last output ended."""
    timed_out = any(_FAULTHANDLER_TIMEOUT.fullmatch(line) for line in stderr)
    notes = [line for line in stderr if is_note(line)]
    if not timed_out or not notes:
        return None
    return notes[-1].removeprefix(_NOTE_PREFIX)
