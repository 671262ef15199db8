"""The proxy on a thread, and the process that records for it."""

import asyncio
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

import psutil

from tokenglass.configs import MIB, InputError, Settings
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.guard import Guard
from tokenglass.diagnostics.tap.proxy import BODY_LIMIT, Proxy
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.under_way import UnderWay
from tokenglass.engine.remote.addresses import base_url

BACKLOG_LIMIT = 256 * MIB  # of exchanges that wait to be recorded
_LOWEST_PRIORITY = 19


class Tap:
    """A recording proxy for the server at `settings.url`, which runs inside a `with`.

    `listener` hears of each finished exchange, on a thread of the tap's. `names` and `origins` are the further hosts
    and web pages to serve. Leaving the `with` waits until every exchange is recorded.
    """

    def __init__(
        self,
        settings: Settings,
        port: int,
        host: str = "127.0.0.1",
        names: list[str] | None = None,
        listener: Callable[[ExchangeSummary], object] = lambda _: None,
        origins: list[str] | None = None,
    ) -> None:
        self.listener = listener
        self._settings = settings
        self._host = host
        self._port = port
        root = base_url(settings.url or "").removesuffix("/v1")
        self.proxy = Proxy(root, Guard(host, names or [], origins or []), self._on_began, self._on_finished)
        self._under_way: dict[int, UnderWay] = {}  # by number, until the listener has heard of each
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="tap")
        # The backlog is the difference of these two. Each has one writer, so they need no lock.
        self._submitted_bytes = 0
        self._recorded_bytes = 0

    @property
    def url(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self.proxy.port}"

    def __enter__(self) -> Self:
        self._recorder = _start_recorder()
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self.proxy.start(self._host, self._port), self._loop).result()
        except InputError:
            self._shut_down()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self.proxy.stop(), self._loop).result()
        self._shut_down()

    def _shut_down(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._recorder.shutdown()
        self._loop.close()

    def under_way(self) -> list[UnderWay]:
        """The exchanges that the listener has yet to hear of. Their requests are read only if this is called."""
        exchanges = list(self._under_way.values())
        for exchange in exchanges:
            if exchange.request is None and exchange.capture.is_sent and not exchange.capture.given_up:
                request_alone = replace(exchange.capture, reads=[])
                with suppress(OSError, RuntimeError):
                    exchange.request = self._recorder.submit(_describe, request_alone, self._settings)
        return exchanges

    def _on_began(self, capture: Capture) -> None:
        self._under_way[capture.number] = UnderWay(capture)

    def _on_finished(self, capture: Capture) -> None:
        """Hand an exchange to the recorder, without waiting for it."""
        if capture.given_up:
            self._tell_unrecorded(capture, f"a body is over the limit of {BODY_LIMIT // MIB} MiB")
            return
        if self._submitted_bytes - self._recorded_bytes > BACKLOG_LIMIT:
            self._tell_unrecorded(capture, f"over {BACKLOG_LIMIT // MIB} MiB are waiting to be recorded")
            return
        try:
            future = self._submit(capture)
        except (OSError, RuntimeError) as error:
            self._tell_unrecorded(capture, str(error))
            return
        self._submitted_bytes += capture.size
        future.add_done_callback(partial(self._on_recorded, capture))

    def _submit(self, capture: Capture) -> Future[ExchangeSummary | None]:
        try:
            return self._recorder.submit(_record, capture, self._settings)
        except BrokenExecutor:  # its process has died
            self._recorder = _start_recorder()
            return self._recorder.submit(_record, capture, self._settings)

    def _on_recorded(self, capture: Capture, future: Future[ExchangeSummary | None]) -> None:
        self._recorded_bytes += capture.size
        error = future.exception()
        if isinstance(error, InputError):
            self._tell_unrecorded(capture, str(error))
        elif error:
            self._tell_unrecorded(capture, f"Tokenglass itself failed ({type(error).__name__})")
        else:
            self._tell(capture, future.result())

    def _tell_unrecorded(self, capture: Capture, cause: str) -> None:
        notice = f"Passed on, but not recorded: {cause}."
        summary = ExchangeSummary(capture.began, capture.path, capture.status or None, notices=[notice])
        self._tell(capture, replace(summary, number=capture.number, total_ms=capture.total_ms))

    def _tell(self, capture: Capture, summary: ExchangeSummary | None) -> None:
        del self._under_way[capture.number]
        if summary:
            with suppress(Exception):  # nothing that the listener does may reach the exchange
                self.listener(summary)


def _start_recorder() -> ProcessPoolExecutor:
    recorder = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_set_up_recorder)
    recorder.submit(int)  # any job starts the process, which is then ready for the first exchange
    return recorder


# The functions below run in the recorder's process. Only that one imports the detectors.


def _set_up_recorder() -> None:
    """Make this process yield the cores to the server, outlast Ctrl+C to finish its work, and end with its parent."""
    if sys.platform == "win32":
        psutil.Process().nice(psutil.IDLE_PRIORITY_CLASS)
    else:
        os.setsid()
        os.nice(_LOWEST_PRIORITY)
    for ending in (signal.SIGINT, signal.SIGTERM):  # the tap ends it, once all that waits is recorded
        signal.signal(ending, signal.SIG_IGN)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    importlib.import_module("tokenglass.diagnostics.tap.recorder")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(0)


def _record(capture: Capture, settings: Settings) -> ExchangeSummary | None:
    from tokenglass.diagnostics.tap.recorder import record_capture

    return record_capture(capture, settings)


def _describe(capture: Capture, settings: Settings) -> ExchangeSummary | None:
    from tokenglass.diagnostics.tap.recorder import describe_request

    return describe_request(capture, settings)
