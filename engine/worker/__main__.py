"""The worker process: it runs jobs from its parent, one at a time, and ends when the parent does."""

import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO, NoReturn

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine.errors import InternalError, Interrupted, NoRuntime
from tokenglass.engine.events import Event, Later, Log
from tokenglass.engine.system import children, watchdog
from tokenglass.engine.worker.protocol import Frame, JobRequest, Outcome

_STDOUT = 1
_STDERR = 2


class _Outbox:
    """Sends a job's events in groups, because waking the parent for each token would take a core from the decoder.

    Each call of the model empties the CPU's caches, so a group's events also cost less when they are made together.
    """

    def __init__(self, pipe: BinaryIO) -> None:
        self.job_number = 0
        self.interval = 0.0
        self._pipe = pipe
        self._waiting: list[Event | Later] = []
        self._last_sent = 0.0
        self._lock = threading.Lock()  # downloads and backends report from their own threads

    def emit(self, event: Event | Later, now: bool = False) -> None:
        with self._lock:
            self._waiting.append(event)
            if now or time.monotonic() - self._last_sent >= self.interval:
                self._send_waiting()

    def finish(self, outcome: Outcome) -> None:
        """Send a job's last frame, with whatever events still wait."""
        with self._lock:
            self._send_waiting(outcome)

    def log(self, line: Log) -> None:
        if line.level == "error":  # the parent quotes stderr if an abort follows
            print(line.text, file=sys.stderr, flush=True)
        if line.level != "debug":
            self.emit(line)

    def _send_waiting(self, outcome: Outcome | None = None) -> None:
        """Make the waiting events and write them as one frame. The caller holds the lock."""
        group = self._waiting
        self._waiting = []
        self._last_sent = time.monotonic()
        events: list[Event] = []
        for item in group:
            if callable(item):
                events.extend(item())
            else:
                events.append(item)
        data = pickle.dumps(Frame(self.job_number, events, outcome))
        try:
            self._pipe.write(data)
            self._pipe.flush()
        except OSError:  # the parent is gone
            os._exit(0)


def _take_stdout() -> BinaryIO:
    """The pipe to the parent. Whatever a library prints goes to stderr from here on, and not among the events."""
    pipe = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(_STDERR, _STDOUT)
    return pipe


def _read_requests(pipe: BinaryIO, requests: "queue.Queue[JobRequest]", cancelled: set[int]) -> None:
    """Take in the parent's jobs and cancels, and end the process when there can be no more."""
    try:
        while True:
            message = pickle.load(pipe)
            if isinstance(message, int):
                cancelled.add(message)
            else:
                requests.put(message)
    finally:
        os._exit(0)  # the parent is gone, however it went


class _NoHost:
    """What a job is given where llama.cpp does not load. Those that never use their host still run."""

    def __init__(self, error: NoRuntime) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error


def _load_host(outbox: _Outbox, cancelled: set[int]) -> tuple[object, Callable[[], AbstractContextManager[None]]]:
    """The host for jobs, and what to run each one inside. These are the slow imports."""
    import numpy as np

    np.seterr(all="ignore")  # values that are not finite are looked for, and reported, where they matter
    try:
        from tokenglass.engine.native.log import log_listeners
        from tokenglass.engine.native.threads import sharing
        from tokenglass.engine.worker.host import Host
    except NoRuntime as error:
        return _NoHost(error), nullcontext
    log_listeners.append(outbox.log)
    return Host(outbox.emit, cancelled=lambda: outbox.job_number in cancelled), sharing.watching


def _run_job(request: JobRequest, host: object, outbox: _Outbox) -> None:
    """Run one job and send its outcome. An error that Tokenglass did not mean to raise becomes InternalError."""
    module_name, function_name = request.name.split(":")
    try:
        job = getattr(importlib.import_module(module_name), function_name)
        value = job(host, *pickle.loads(request.arguments))
        outbox.finish(Outcome(value))
    except (InputError, EngineError, Interrupted) as error:
        outbox.finish(Outcome(error=error))
    except (MemoryError, OSError) as error:  # the machine's doing
        if isinstance(error, OSError) and children.is_native_crash(error):
            print(error, file=sys.stderr, flush=True)
            os.abort()
        outbox.finish(Outcome(error=EngineError(str(error) or "out of memory")))
    except Exception as error:
        outbox.finish(Outcome(error=InternalError.of(error)))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    outbox = _Outbox(_take_stdout())
    requests: queue.Queue[JobRequest] = queue.Queue()
    cancelled: set[int] = set()
    threading.Thread(target=_read_requests, args=(children.take_stdin(), requests, cancelled), daemon=True).start()
    watchdog.armed = True

    host, watching_load = _load_host(outbox, cancelled)  # only once stdout is taken and stdin is watched
    gc.freeze()  # a collection in mid-reply need not walk the modules
    while True:
        request = requests.get()
        outbox.job_number = request.number
        outbox.interval = request.interval
        # The set is copied because the other thread may add to it.
        finished = [number for number in list(cancelled) if number < request.number]
        cancelled.difference_update(finished)
        with watching_load():
            _run_job(request, host, outbox)


main()
