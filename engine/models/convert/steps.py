"""Running a step of `child`, with progress. It ends when it is cancelled, or when this process does."""

import os
import queue
import re
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models.progress import Progress

# Run by its path: this package imports gguf, and llama.cpp's converter must get its own copy of that.
_CHILD = str(Path(__file__).with_name("child.py"))
_COUNT = re.compile(r"\[ *(\d+)/ *(\d+)\]|Writing: +(\d+)%")  # the quantiser's tensors, or the converter's bar
_ERROR = re.compile(r"^(?:ERROR:(?:[\w.-]+:)?|[\w.]*(?:Error|Exception):)\s*(.+)")


def run(label: str, progress: Progress, *arguments: object, environment: dict[str, str] | None = None) -> None:
    command, pipe = [sys.executable, "-P", _CHILD, *map(str, arguments)], subprocess.PIPE
    variables = {**os.environ, **(environment or {}), "PYTHONIOENCODING": "utf-8"}
    lines, last, done, total = queue.Queue[str | None](), deque[str](maxlen=40), 0, 0
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=variables, encoding="utf-8", errors="replace"
    ) as child:

        def read() -> None:
            for line in child.stdout or ():
                lines.put(line.strip())
            lines.put(None)

        threading.Thread(target=read, daemon=True).start()
        try:
            while True:
                progress(label, done, total)  # which is also where a cancel is noticed
                with suppress(queue.Empty):
                    if (line := lines.get(timeout=0.5)) is None:
                        break
                    last += [line] if line else []
                    if count := _COUNT.search(line):
                        done, total = int(count[1] or count[3]), int(count[2] or 100)
            status = child.wait()
        finally:
            child.kill()
    if status:
        errors = [found[1] for line in last if (found := _ERROR.match(line))]
        killed = f"it was ended by signal {-status}, perhaps for lack of memory"
        cause = killed if status < 0 else (errors or list(last) or ["it gave no reason"])[-1]
        raise InputError(f"{label[0].lower()}{label[1:]} failed: {cause:.400}")
