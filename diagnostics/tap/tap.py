"""The proxy on a thread, and the process that records for it."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Self

from tokenglass.configs import MIB, InputError, Settings
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.proxy import BODY_LIMIT, Proxy
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.engine.remote.transport import base_url

BACKLOG_LIMIT = 256 * MIB  # of exchanges that wait to be recorded


def _begin() -> None:
    """The recorder yields the cores to the server, outlasts Ctrl+C to finish its work, and ends with its parent."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    with suppress(AttributeError):  # Windows
        os.setsid()
        os.nice(19)
    for ending in (signal.SIGINT, signal.SIGTERM):  # the tap ends it, once all that waits is recorded
        signal.signal(ending, signal.SIG_IGN)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threading.Thread(target=follow, daemon=True).start()
    __import__("tokenglass.diagnostics.tap.recorder")


def _record(copy: Capture, settings: Settings) -> ExchangeSummary | None:
    from tokenglass.diagnostics.tap.recorder import trace

    return trace(copy, settings)


class Tap:
    """`listener` hears of each finished exchange, on a thread of the tap's. Leaving waits until all are recorded."""

    def __init__(
        self,
        settings: Settings,
        port: int,
        host: str = "127.0.0.1",
        names: list[str] | None = None,
        listener: Callable[[ExchangeSummary], object] = lambda _: None,
        origins: list[str] | None = None,
    ) -> None:
        self.listener, self._settings, self._port, self._host = listener, settings, port, host
        root = base_url(settings.url or "").removesuffix("/v1")
        self.proxy = Proxy(root, host, names or [], origins or [], self._finished)
        self._loop, self._queued, self._done = asyncio.new_event_loop(), 0, 0  # bytes; each has one writer
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="tap")

    @property
    def url(self) -> str:
        return f"http://{f'[{self._host}]' if ':' in self._host else self._host}:{self.proxy.port}"

    def _new_recorder(self) -> None:
        self._recorder = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)
        self._recorder.submit(int)

    def __enter__(self) -> Self:
        self._new_recorder()
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self.proxy.start(self._port), self._loop).result()
        except InputError:
            self._end()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self.proxy.stop(), self._loop).result()
        self._end()

    def _end(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._recorder.shutdown()
        self._loop.close()

    def _finished(self, copy: Capture) -> None:
        size, unrecorded = (
            len(copy.request) + copy.received,
            ExchangeSummary(copy.began, copy.path, copy.status or None),
        )

        def tell(found: ExchangeSummary | None = unrecorded, cause: object = None) -> None:
            unrecorded.notices = [f"Passed on, but not recorded: {cause}."]
            with suppress(Exception):  # nothing here may reach the exchange
                if found:
                    self.listener(found)

        def recorded(future: "Future[ExchangeSummary | None]") -> None:
            self._done += size
            if error := future.exception():
                tell(
                    cause=error
                    if isinstance(error, InputError)
                    else f"Tokenglass itself failed ({type(error).__name__})"
                )
            else:
                tell(future.result())

        if copy.room < 0:
            return tell(cause=f"a body is over the limit of {BODY_LIMIT // MIB} MiB")
        if self._queued - self._done > BACKLOG_LIMIT:
            return tell(cause=f"over {BACKLOG_LIMIT // MIB} MiB are waiting to be recorded")
        try:
            try:
                future = self._recorder.submit(_record, copy, self._settings)
            except BrokenExecutor:
                self._new_recorder()
                future = self._recorder.submit(_record, copy, self._settings)
        except (OSError, RuntimeError) as error:
            return tell(cause=error)
        self._queued += size
        future.add_done_callback(recorded)
