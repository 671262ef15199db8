"""The backend, on a thread of its own. Calls wait their turn there, and the screen never does."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenglass.engine import Backend, EngineError, InputError, Interrupted, Listener, Settings, ignore
from tokenglass.engine.events import Event, Loaded, Log, Progress, Token
from tokenglass.engine.system.estimate import Estimate

T = TypeVar("T")
FRAME = 1 / 5  # seconds between repaints of a stream: each one takes time from the decoder's cores


class Runner:
    def __init__(self, connect: Callable[[Settings], Backend], changed: Callable[[], None]) -> None:
        self._connect, self._changed = connect, changed
        self._thread = ThreadPoolExecutor(1, "backend")
        self._endpoint: object = None
        self._closed = False
        self.backend: Backend | None = None
        self.loaded: Loaded | None = None
        self.progress: Progress | None = None
        self.estimate = Estimate()
        self.log: deque[Log] = deque(maxlen=2000)
        self.jobs = self.started = 0  # running or waiting; ever
        self.stopping = False

    @property
    def engine(self) -> Backend | None:
        """The local engine, while its worker runs."""
        return self.backend if self.backend and self.backend.pid else None

    async def run(self, settings: Settings, work: Callable[[Backend, Listener], T], listener: Listener = ignore) -> T:
        """Do something that the user waits for and may stop. Raises InputError, EngineError or Interrupted."""

        def listen(event: Event) -> None:
            if isinstance(event, Token):
                self.progress = None
            elif isinstance(event, Progress):
                self.estimate.take(event)
                self.progress = event
            elif isinstance(event, Log):
                self.log.append(event)
            if self.stopping and self.backend:  # the stop may have come between two calls
                self.backend.cancel()
            listener(event)

        def job() -> T:
            if self.stopping or self._closed:
                raise Interrupted
            return work(self._backend_for(settings), listen)

        self.jobs, self.started = self.jobs + 1, self.started + 1
        self._changed()
        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        finally:
            self.jobs -= 1
            self.progress, self.stopping = None, self.stopping and self.jobs > 0
            self._changed()

    async def ask(self, question: Callable[[Backend], T]) -> T | None:
        """Ask the idle engine something in passing. Raises InputError; None if there is no answer now."""
        if self.jobs or not self.loaded or self._closed or not (engine := self.engine):
            return None
        try:
            return await asyncio.wrap_future(self._thread.submit(question, engine))
        except (EngineError, Interrupted):
            return None

    def _backend_for(self, settings: Settings) -> Backend:
        endpoint = settings.url and (settings.url, settings.api_key_env, settings.timeout)
        if self.backend is None or endpoint != self._endpoint:
            if self.backend:
                self.backend.close()
            self.backend, self._endpoint, self.loaded = self._connect(settings), endpoint, None
            self.backend.interval = FRAME * 0.9
        if not settings.model and not settings.url:
            raise InputError("no model is chosen: press Ctrl+L")
        return self.backend

    def stop(self) -> None:
        """Cancel what is running. Asked twice, kill the worker."""
        if self.stopping and self.backend:
            self.backend.kill()
        self.stopping = self.jobs > 0
        if self.stopping and self.backend:
            self.backend.cancel()
        self._changed()

    def close(self) -> None:
        self._closed = self.stopping = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self.backend:
            self.backend.kill()  # closing its pipes under a thread that reads them would block
            self._thread.shutdown()
            self.backend.close()
