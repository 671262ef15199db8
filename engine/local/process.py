"""The parent's side of the worker process."""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine.errors import Crashed, InternalError, Interrupted
from tokenglass.engine.events import Event
from tokenglass.engine.request import Cancellation
from tokenglass.engine.system import children, watchdog
from tokenglass.engine.system.interruptible import interruptibly
from tokenglass.engine.worker.protocol import Frame, JobRequest, Outcome

_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # an abort would otherwise start a debugger
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own threads would compete with the decoder's
    "PYTHONIOENCODING": "utf-8",
}
# GNU OpenMP's threads then spin for as long as by default, but not at all when they outnumber the CPUs. See
# engine/native/threads.py. On Windows, the first would stop all spinning.
_SPINNING = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "300000"}
_STDERR_LINES_KEPT = 200
_STDERR_LINES_QUOTED = 3
_STDERR_WAIT_SECONDS = 2  # for the last lines of a worker that has died

_started_early: list["Worker"] = []


def start_early() -> None:
    """Start the next engine's worker now: importing llama.cpp then overlaps with reading the command line."""
    _started_early.append(Worker())


def new_worker() -> "Worker":
    return _started_early.pop() if _started_early else Worker()


def _environment() -> dict[str, str]:
    user_set_spinning = any(name in os.environ for name in _SPINNING)
    if sys.platform != "linux" or user_set_spinning:
        return {**os.environ, **_ENVIRONMENT}
    return {**os.environ, **_ENVIRONMENT, **_SPINNING}


class Worker:
    """One worker process, and the pipes to it. See `engine/worker/protocol.py` for what crosses them."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] = children.start_python(
            ["-m", "tokenglass.engine.worker"],
            _environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.pid = self._process.pid
        self._stderr: deque[str] = deque(maxlen=_STDERR_LINES_KEPT)
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()
        self._send_lock = threading.RLock()  # a cancel may come from another thread, or from a signal handler
        self._last_job_sent = 0
        self._last_job_finished = 0  # and read to its end
        self._killed = False

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    def run(
        self, job: str, arguments: object, interval: float, cancellation: Cancellation
    ) -> Generator[Event, None, Any]:
        """Yield a job's events and return its value. Closing the generator cancels the job."""
        number = self._last_job_sent + 1
        request = JobRequest(number, interval, job, pickle.dumps(arguments))

        def cancel() -> None:
            self._send(number)

        self._stderr.clear()
        try:
            self._last_job_sent = number
            self._send(request)
            with cancellation.on_cancel(cancel):
                outcome = yield from self._receive()
        except GeneratorExit:
            cancel()
            raise
        except BaseException:  # such as Ctrl+C in mid-frame, after which the pipes cannot be trusted
            self.kill()
            raise
        if outcome.error:
            raise outcome.error
        return outcome.value

    def drain(self) -> None:
        """Read any abandoned job to its end, so that not even its crash is taken for the next one's."""
        try:
            for _event in self._receive():
                pass
        except (EngineError, InputError):
            self.kill()
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        self._killed = True
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe:
                with suppress(OSError):
                    pipe.close()

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self._stderr.append(line.decode(errors="replace").strip())

    def _send(self, message: JobRequest | int) -> None:
        assert self._process.stdin
        with self._send_lock, suppress(OSError, ValueError, RuntimeError):  # reading will find out that it has died
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def _receive(self) -> Generator[Event, None, Outcome]:
        """Yield the events of the last job that was sent, and return its outcome. Other jobs' frames are skipped."""
        outcome = Outcome()
        while self._last_job_finished != self._last_job_sent:
            frame = self._read_frame()
            if frame.job_number != self._last_job_sent:
                continue
            if frame.outcome is not None:
                outcome = frame.outcome
                self._last_job_finished = frame.job_number  # first, since the caller may not take all the events
            yield from frame.events
        return outcome

    def _read_frame(self) -> Frame:
        assert self._process.stdout
        try:
            frame: Frame = interruptibly(partial(pickle.load, self._process.stdout))
        except (EOFError, ValueError, pickle.UnpicklingError):
            raise self._cause_of_death() from None
        return frame

    def _cause_of_death(self) -> Exception:
        """Wait for the worker to end, and make the error that says why it did."""
        status = self._process.wait()
        self._stderr_reader.join(_STDERR_WAIT_SECONDS)
        if self._killed:
            return Interrupted()
        stderr = list(self._stderr)
        overrun = watchdog.expired(stderr)
        if overrun:
            return InputError(f"{overrun} and was stopped")

        messages = [line for line in stderr if line and not watchdog.is_note(line)]
        if status > 0 and "Traceback (most recent call last):" in stderr:
            return InternalError(f"the worker ended with {messages[-1]}")
        ending = children.ending(status)
        last_words = "; ".join(messages[-_STDERR_LINES_QUOTED:]) or "no message"
        if sys.platform == "win32" and not children.crashed(status):  # a killer may choose any status
            return EngineError(f"the engine died ({ending}), by itself or killed from outside: {last_words}")
        if ending in ("SIGKILL", "SIGTERM"):
            return EngineError(f"the engine died ({ending}): it was killed from outside, perhaps for lack of memory")
        return Crashed(f"the engine died ({ending}): {last_words}")
