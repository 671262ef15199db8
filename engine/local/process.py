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

from tokenglass.engine.errors import Crashed, EngineError, InputError, InternalError, Interrupted
from tokenglass.engine.events import Event
from tokenglass.engine.request import Cancellation
from tokenglass.engine.system import watchdog

_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # an abort would otherwise start a debugger
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own threads would compete with the decoder's
    "PYTHONIOENCODING": "utf-8",
}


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
        self._job = self._finished = 0  # the numbers of the last job that was sent, and that was read to its end
        self._killed = False

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            self._stderr.extend(line.decode(errors="replace").strip() for line in lines)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with self._sending, suppress(OSError, ValueError, RuntimeError):  # reading will find out that it has died
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def run(self, job: str, arguments: object, interval: float, stop: Cancellation) -> Generator[Event, None, Any]:
        """Yield a job's events and return its value. Closing the generator cancels the job."""
        message = (number := self._job + 1), interval, job, pickle.dumps(arguments)
        self._stderr.clear()
        try:
            self._job = number
            self._send(message)
            with stop.calling(lambda: self._send(number)):
                value, error = yield from self._receive()
        except GeneratorExit:
            self._send(number)
            raise
        except BaseException:  # such as Ctrl+C in mid-frame, after which the pipes cannot be trusted
            self.kill()
            raise
        if error:
            raise error
        return value

    def settle(self) -> None:
        """Read an abandoned job to its end, so that not even its crash is taken for the next one's."""
        try:
            deque(self._receive(), 0)
        except BaseException as error:
            self.kill()
            if not isinstance(error, EngineError | InputError):
                raise

    def _receive(self) -> Generator[Event, None, Any]:
        assert self._process.stdout
        outcome = None
        while self._finished != self._job:
            try:
                number, events, outcome = pickle.load(self._process.stdout)
            except (EOFError, ValueError, pickle.UnpicklingError):
                raise self._death() from None
            if number == self._job:
                self._finished = number if outcome else self._finished
                yield from events
        return outcome

    def _death(self) -> Exception:
        status = self._process.wait()
        self._reader.join(2)
        if self._killed:
            return Interrupted()
        if overrun := watchdog.expired(list(self._stderr)):
            return InputError(f"{overrun} and was stopped")
        how = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        last = [line for line in self._stderr if line and not watchdog.is_note(line)][-3:]
        if status > 0 and "Traceback (most recent call last):" in self._stderr:
            return InternalError(f"the worker ended with {last[-1]}")
        if how in ("SIGKILL", "SIGTERM"):
            return EngineError(f"the engine died ({how}): it was killed from outside, perhaps for lack of memory")
        return Crashed(f"the engine died ({how}): {'; '.join(last) or 'no message'}")

    def kill(self) -> None:
        self._killed = True
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()
