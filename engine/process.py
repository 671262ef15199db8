"""The parent's side of the worker process."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine import watchdog
from tokenglass.engine.events import Event

_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # an abort would otherwise start a debugger
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own threads would compete with the decoder's
    "PYTHONIOENCODING": "utf-8",
}


class Interrupted(Exception):
    """A job was cancelled before it had a result."""


_spare: list["Worker"] = []


def start_early() -> None:
    """Start the next engine's worker now: importing llama.cpp then overlaps with reading the command line."""
    _spare.append(Worker())


def new_worker() -> "Worker":
    return _spare.pop() if _spare else Worker()


class Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenglass.engine.worker"],  # -P keeps the current folder off sys.path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT},
            start_new_session=True,  # Ctrl+C is the parent's to interpret
        )
        self.pid = self._process.pid
        self._stderr: deque[str] = deque(maxlen=200)
        self._reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._reader.start()
        self._sending = threading.RLock()  # cancel may come from another thread, or from a signal handler
        self._job = 0
        self._killed = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            self._stderr.extend(line.decode(errors="replace").strip() for line in lines)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with self._sending, suppress(OSError, ValueError, RuntimeError):  # reading will find out that it has died
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def run(self, job: str, arguments: tuple[Any, ...], interval: float) -> Generator[Event, None, Any]:
        """Yield a job's events and return its value. Closing the generator cancels the job."""
        self._job += 1
        self._stderr.clear()
        self._send((self._job, interval, job, pickle.dumps(arguments)))
        items = self._receive()
        try:
            while not isinstance(item := next(items), tuple):
                yield item
        except GeneratorExit:
            self.cancel()
            with suppress(EngineError, InputError, Interrupted):
                next(item for item in items if isinstance(item, tuple))
            raise
        except BaseException:  # such as Ctrl+C in mid-message, after which the stream cannot be trusted
            self.kill()
            raise
        if item[0] == "value":
            return item[1]
        raise item[1] or Interrupted()

    def _receive(self) -> Generator[Any, None, None]:
        assert self._process.stdout
        while True:
            try:
                group = pickle.load(self._process.stdout)
            except (EOFError, ValueError, pickle.UnpicklingError):
                raise self._death() from None
            yield from group

    def _death(self) -> Exception:
        status = self._process.wait()
        self._reader.join(2)
        if self._killed:
            return Interrupted()
        if overrun := watchdog.expired(list(self._stderr)):
            return InputError(f"{overrun} and was stopped")
        how = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        last = [line for line in self._stderr if line and not watchdog.is_note(line)][-3:]
        unexplained = "it was killed from outside, perhaps for lack of memory" if how == "SIGKILL" else "no message"
        return EngineError(f"the engine died ({how}): {'; '.join(last) or unexplained}")

    def cancel(self) -> None:
        self._send(self._job)

    def kill(self) -> None:
        self._killed = True
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()
