"""Running a step of `child`, with progress. It ends when it is cancelled, or when this process does."""

import os
import queue
import re
import subprocess
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models.progress import ReportProgress
from tokenglass.engine.system import children

# Run by its path: this package imports gguf, and llama.cpp's converter must get its own copy of that.
_CHILD = str(Path(__file__).with_name("child.py"))
_POLL_SECONDS = 0.5
_KEPT_LINES = 40  # of the child's last output, in which the cause of a failure is looked for

_PROGRESS_LINE = re.compile(
    r"""
    \[ [ ]* (?P<done>\d+) / [ ]* (?P<total>\d+) \]  # the quantiser counts tensors: [  12/ 272]
    | Writing: [ ]+ (?P<percent>\d+) %              # the converter draws a bar
    """,
    re.VERBOSE,
)
_ERROR_LINE = re.compile(
    r"""
    (?: ERROR: (?: [\w.-]+ : )?         # from pip or a logger, perhaps with the logger's name
      | [\w.]* (?:Error|Exception) :    # the last line of a traceback
    )
    \s* (?P<message> .+ )
    """,
    re.VERBOSE,
)


def run(label: str, progress: ReportProgress, *arguments: object, environment: dict[str, str] | None = None) -> None:
    """Run the step of `child` that the first argument names. If it fails, an InputError gives the cause."""
    with children.start_python(
        [_CHILD, *(str(argument) for argument in arguments)],
        {**os.environ, **(environment or {}), "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.PIPE,  # never written: the child ends when it closes
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            last_lines = _follow(child.stdout or (), label, progress)
            status = child.wait()
        finally:
            child.kill()
    if status:
        step = label[0].lower() + label[1:]
        raise InputError(f"{step} failed: {_failure_cause(status, last_lines):.400}")


def _follow(output: Iterable[str], label: str, progress: ReportProgress) -> list[str]:
    """Report progress until the child's output ends, and return its last lines."""
    lines: queue.Queue[str | None] = queue.Queue()
    threading.Thread(target=_read_lines, args=(output, lines), daemon=True).start()
    last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
    done = 0
    total = 0
    while True:
        progress(label, done, total)  # which is also where a cancel is noticed
        try:
            line = lines.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        if line is None:
            return list(last_lines)
        if line:
            last_lines.append(line)
        counts = _progress_in(line)
        if counts:
            done, total = counts


def _read_lines(output: Iterable[str], lines: queue.Queue[str | None]) -> None:
    """Queue each line of the output, and then None."""
    for line in output:
        lines.put(line.strip())
    lines.put(None)


def _progress_in(line: str) -> tuple[int, int] | None:
    """How much is done, and of how much, if a line of output says."""
    match = _PROGRESS_LINE.search(line)
    if not match:
        return None
    if match["percent"]:
        return int(match["percent"]), 100
    return int(match["done"]), int(match["total"])


def _failure_cause(status: int, last_lines: list[str]) -> str:
    """Why a child failed: the signal that ended it, or else its last error, or else its last line."""
    if status < 0 or children.crashed(status):
        return f"it was ended by {children.ending(status)}, perhaps for lack of memory"
    for line in reversed(last_lines):
        error = _ERROR_LINE.match(line)
        if error:
            return error["message"]
    return last_lines[-1] if last_lines else "it gave no reason"
