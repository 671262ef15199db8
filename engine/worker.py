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

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine import watchdog
from tokenglass.engine.events import Event, Later, Log


class _Outbox:
    """Sends events in groups: waking the parent for each token would take a core from the decoder.

    Each call of the model empties the CPU's caches, so a group's events also cost less when they are made together.
    """

    def __init__(self, pipe: BinaryIO) -> None:
        self.interval = 0.0
        self._pipe, self._waiting, self._sent = pipe, list[Any](), 0.0
        self._lock = threading.Lock()  # downloads and backends report from their own threads

    def emit(self, event: Event | Later | tuple[str, Any], now: bool = False) -> None:
        with self._lock:
            self._waiting.append(event)
            if now or time.monotonic() - self._sent >= self.interval:
                group, self._waiting, self._sent = self._waiting, [], time.monotonic()
                data = pickle.dumps([each for item in group for each in (item() if callable(item) else [item])])
                try:
                    self._pipe.write(data)
                    self._pipe.flush()
                except OSError:
                    os._exit(0)

    def log(self, line: Log) -> None:
        if line.level == "error":  # the parent quotes stderr if an abort follows
            print(line.text, file=sys.stderr, flush=True)
        if line.level != "debug":
            self.emit(line)


def _listen(jobs: "queue.SimpleQueue[tuple[Any, ...]]", cancelled: set[int]) -> None:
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
    jobs: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    cancelled: set[int] = set()
    threading.Thread(target=_listen, args=(jobs, cancelled), daemon=True).start()
    watchdog.armed = True

    import numpy as np

    from tokenglass.engine.host import Host
    from tokenglass.engine.native import lib
    from tokenglass.engine.native.context import Cancelled

    gc.freeze()  # a collection in mid-reply need not walk the modules
    np.seterr(all="ignore")  # values that are not finite are looked for, and reported, where they matter
    lib.listeners.append(outbox.log)
    number = 0
    host = Host(outbox.emit, lambda: number in cancelled)
    while True:
        number, outbox.interval, job, arguments = jobs.get()
        module, name = job.split(":")
        result: tuple[str, Any]
        try:
            result = "value", getattr(importlib.import_module(module), name)(host, *pickle.loads(arguments))
        except Cancelled:
            result = "cancelled", None
        except InputError as error:
            result = "error", InputError(str(error))
        except EngineError as error:
            result = "error", EngineError(str(error))
        except Exception as error:
            result = "error", EngineError(f"{name} failed in the worker: {error!r}")
        outbox.emit(result, now=True)
        cancelled.discard(number)


if __name__ == "__main__":
    main()
