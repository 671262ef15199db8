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
from typing import Any, BinaryIO

from tokenglass.engine.errors import EngineError, InputError, InternalError, Interrupted
from tokenglass.engine.events import Event, Later, Log
from tokenglass.engine.system import watchdog


class _Outbox:
    """Sends events in groups: waking the parent for each token would take a core from the decoder.

    A frame is the job's number, its events and, in the last one, its value and error.
    Each call of the model empties the CPU's caches, so a group's events also cost less when they are made together.
    """

    def __init__(self, pipe: BinaryIO) -> None:
        self.job, self.interval = 0, 0.0
        self._pipe, self._waiting, self._sent = pipe, list[Any](), 0.0
        self._lock = threading.Lock()  # downloads and backends report from their own threads

    def emit(self, event: Event | Later, now: bool = False, outcome: object = None) -> None:
        with self._lock:
            self._waiting.append(event)
            if now or time.monotonic() - self._sent >= self.interval:
                group, self._waiting, self._sent = self._waiting, [], time.monotonic()
                events = [each for item in group for each in (item() if callable(item) else [item])]
                data = pickle.dumps((self.job, events, outcome))
                try:
                    self._pipe.write(data)
                    self._pipe.flush()
                except OSError:
                    os._exit(0)

    def finish(self, value: object = None, error: BaseException | None = None) -> None:
        """Send a job's last frame, with whatever events still wait."""
        self.emit(lambda: [], now=True, outcome=(value, error))

    def log(self, line: Log) -> None:
        if line.level == "error":  # the parent quotes stderr if an abort follows
            print(line.text, file=sys.stderr, flush=True)
        if line.level != "debug":
            self.emit(line)


def _listen(jobs: "queue.Queue[tuple[Any, ...]]", cancelled: set[int]) -> None:
    try:
        while True:
            message = pickle.load(sys.stdin.buffer)
            if isinstance(message, int):
                cancelled.add(message)
            else:
                jobs.put(message)
    finally:
        os._exit(0)  # the parent is gone, however it went


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    outbox = _Outbox(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # whatever a library prints must not land among the events
    jobs: queue.Queue[tuple[Any, ...]] = queue.Queue()
    cancelled: set[int] = set()
    threading.Thread(target=_listen, args=(jobs, cancelled), daemon=True).start()
    watchdog.armed = True

    import numpy as np

    from tokenglass.engine.native import lib
    from tokenglass.engine.worker.host import Host

    gc.freeze()  # a collection in mid-reply need not walk the modules
    np.seterr(all="ignore")  # values that are not finite are looked for, and reported, where they matter
    lib.listeners.append(outbox.log)
    host = Host(outbox.emit, lambda: outbox.job in cancelled)
    while True:
        outbox.job, outbox.interval, job, arguments = jobs.get()
        cancelled.difference_update([number for number in list(cancelled) if number < outbox.job])
        module, name = job.split(":")
        try:
            value = getattr(importlib.import_module(module), name)(host, *pickle.loads(arguments))
            outbox.finish(value)
        except (InputError, EngineError, Interrupted) as error:
            outbox.finish(error=error)
        except (MemoryError, OSError) as error:  # the machine's doing
            outbox.finish(error=EngineError(str(error) or "out of memory"))
        except Exception as error:
            outbox.finish(error=InternalError.of(error))


main()
