"""The backend, on a thread of its own. Calls wait their turn there, and the screen never does."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenglass.engine import Backend, EngineError, InputError, Interrupted, Listener, Settings, ignore
from tokenglass.engine.events import Event, Loaded, Log, Progress, Token
from tokenglass.engine.system.step_timer import StepTimer

T = TypeVar("T")
FRAME_SECONDS = 1 / 5  # between repaints of a stream: each one takes time from the decoder's cores
_EVENT_INTERVAL_SECONDS = 0.9 * FRAME_SECONDS  # how often the backend sends its events: a little faster than frames
_KEPT_LOG_LINES = 2000


class Runner:
    """Connects to the backend that the settings ask for, runs jobs on it in order, and keeps their progress and log."""

    def __init__(self, connect: Callable[[Settings], Backend], on_change: Callable[[], None]) -> None:
        """`on_change` is called when a job is queued, ends or is asked to stop."""
        self.backend: Backend | None = None
        self.loaded: Loaded | None = None
        self.progress: Progress | None = None
        self.step_timer = StepTimer()
        self.log: deque[Log] = deque(maxlen=_KEPT_LOG_LINES)
        self.active_jobs = 0  # running or waiting
        self.jobs_started = 0
        self.stopping = False
        self._connect = connect
        self._on_change = on_change
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="backend")
        self._endpoint_settings: object = None  # those with which `backend` was made; None for the local engine
        self._closed = False

    @property
    def busy(self) -> bool:
        return self.active_jobs > 0

    @property
    def engine(self) -> Backend | None:
        """The local engine, while its worker runs."""
        return self.backend if self.backend and self.backend.pid else None

    async def run(self, settings: Settings, work: Callable[[Backend, Listener], T], listener: Listener = ignore) -> T:
        """Run a job that the user waits for and may stop. Raises InputError, EngineError or Interrupted."""

        def on_event(event: Event) -> None:
            self._track(event)
            if self.stopping and self.backend:  # the stop may have come between two calls
                self.backend.cancel()
            listener(event)

        def job() -> T:
            if self.stopping or self._closed:
                raise Interrupted
            backend = self._backend_for(settings)
            return work(backend, on_event)

        self.active_jobs += 1
        self.jobs_started += 1
        self._on_change()
        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        finally:
            self.active_jobs -= 1
            self.progress = None
            if not self.busy:
                self.stopping = False
            self._on_change()

    async def ask(self, question: Callable[[Backend], T]) -> T | None:
        """Ask the idle local engine something in passing. Raises InputError; None if there is no answer now."""
        if self.busy or not self.loaded or self._closed:
            return None
        engine = self.engine
        if not engine:
            return None
        try:
            return await asyncio.wrap_future(self._thread.submit(question, engine))
        except (EngineError, Interrupted):
            return None

    def stop(self) -> None:
        """Cancel the jobs that are running or waiting. Asked a second time, kill the worker."""
        if self.stopping and self.backend:
            self.backend.kill()
        self.stopping = self.busy
        if self.stopping and self.backend:
            self.backend.cancel()
        self._on_change()

    def close(self) -> None:
        self._closed = True
        self.stopping = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self.backend:
            self.backend.kill()  # closing its pipes under a thread that reads them would block
            self._thread.shutdown()
            self.backend.close()

    def _track(self, event: Event) -> None:
        if isinstance(event, Token):
            self.progress = None
        elif isinstance(event, Progress):
            self.step_timer.update(event)
            self.progress = event
        elif isinstance(event, Log):
            self.log.append(event)

    def _backend_for(self, settings: Settings) -> Backend:
        """The present backend, or a new one if the settings point elsewhere. The local engine serves any model."""
        endpoint_settings = (settings.url, settings.api_key_env, settings.timeout) if settings.url else None
        if self.backend is None or endpoint_settings != self._endpoint_settings:
            if self.backend:
                self.backend.close()
            self.backend = self._connect(settings)
            self.backend.interval = _EVENT_INTERVAL_SECONDS
            self._endpoint_settings = endpoint_settings
            self.loaded = None
        if not settings.model and not settings.url:
            raise InputError("no model is chosen: press Ctrl+L")
        return self.backend
