"""A time limit that holds even inside one long C call, by ending the worker process."""

import faulthandler
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NOTE = "time limit: "
armed = False  # only the worker may be ended this way


@contextmanager
def time_limit(seconds: int, what: str) -> Iterator[None]:
    if armed:
        print(f"{_NOTE}{what} ran for more than {seconds} s", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        if armed:
            faulthandler.cancel_dump_traceback_later()


def is_note(line: str) -> bool:
    return line.startswith(_NOTE)


def expired(stderr: list[str]) -> str | None:
    """What ran out of time, if that is why a worker with this last output ended."""
    if not any(re.fullmatch(r"Timeout \([\d:]+\)!", line) for line in stderr):
        return None
    return next((line.removeprefix(_NOTE) for line in reversed(stderr) if is_note(line)), None)
