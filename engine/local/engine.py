"""A model on this machine, in a worker process that is started, and started again, as needed."""

import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, cast

from tokenglass.configs import Settings
from tokenglass.engine.backend import Arguments, Backend, Events, Listener, Value, ignore
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Done, Event, Loaded, Token
from tokenglass.engine.job import job_name
from tokenglass.engine.local.process import Worker, new_worker
from tokenglass.engine.request import Cancellation, Request
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.preview import Preview
from tokenglass.engine.worker.handles import generation, jobs


class Engine(Backend):
    """The backend for a local model. It runs one job at a time, and a call from another thread waits for its turn."""

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        super().__init__(settings, **values)
        self._worker: Worker | None = None
        self._job_lock = threading.Lock()
        self._job_thread: int | None = None  # the thread that holds the lock
        self._images: list[Image] = []  # those of `show`
        self._worker_with_images: Worker | None = None

    @property
    def pid(self) -> int | None:
        """The worker's process id, while there is one."""
        worker = self._worker
        return worker.pid if worker and worker.alive else None

    def start(self) -> Worker:
        """The worker, started now if none is alive. It imports llama.cpp while the caller does something else."""
        if not (self._worker and self._worker.alive):
            self.close()
            self._worker = new_worker()
        return self._worker

    def _run(
        self, job: Callable[..., Any], arguments: tuple[Any, ...], callers_cancellation: Cancellation
    ) -> Generator[Event, None, Any]:
        """Yield a job's events and return its value. Both the caller's cancellation and `cancel` stop it."""
        if self._job_thread == threading.get_ident():  # it would wait for itself
            raise RuntimeError("finish or close the engine's running stream before the next call")
        with self._job_lock, self.cancellable() as cancellation, callers_cancellation.on_cancel(cancellation.cancel):
            self._job_thread = threading.get_ident()
            try:
                # Any of these steps may find the worker dead, so each asks for it anew.
                self.start().drain()
                cancellation.check()
                yield from self._send_images(cancellation)
                return (yield from self.start().run(job_name(job), arguments, self.interval, cancellation))
            finally:
                self._job_thread = None

    def _send_images(self, cancellation: Cancellation) -> Generator[Event, None, None]:
        """Give the worker the images of `show`, unless this very worker has them."""
        if not self._images:
            return
        worker = self.start()
        if worker is not self._worker_with_images:
            yield from worker.run(job_name(jobs.add_images), (self._images,), self.interval, cancellation)
            self._worker_with_images = worker

    def call(
        self, job: Callable[[Any, *Arguments], Value], *arguments: *Arguments, listener: Listener = ignore
    ) -> Value:
        with closing(self._run(job, arguments, Cancellation())) as events:
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    return cast(Value, end.value)
                listener(event)

    def load(self, listener: Listener = ignore, settings: Settings | None = None) -> Loaded:
        wants_notices = listener is not ignore  # notices that nobody would hear wait for the first reply
        return self.call(jobs.load, settings or self.settings, wants_notices, listener=listener)

    def generate(self, request: Request) -> Events:
        last_token_time = 0.0
        try:
            with closing(self._run(generation.generate, (request,), request.cancellation)) as events:
                for event in events:
                    if isinstance(event, Token):
                        last_token_time = event.time
                    yield event
        except Interrupted:
            yield Done("cancelled", last_token_time)

    def add_images(self, images: Iterable[Image]) -> None:
        self._images = [image for image in images if image.data]
        self._worker_with_images = None

    def preview(self, request: Request) -> Preview:
        return self.call(jobs.preview, request)

    def count(self, text: str, settings: Settings | None = None) -> int:
        return self.call(jobs.count, settings or self.settings, text)

    def device_memory(self) -> dict[str, tuple[int, int]]:
        return self.call(jobs.device_memory) if self.pid else {}

    def reset(self) -> None:
        if self.pid:
            self.call(jobs.reset)

    def kill(self) -> None:
        worker = self._worker
        if worker:
            worker.kill()
        self.cancel()

    def close(self) -> None:
        worker = self._worker
        self._worker = None
        if worker:
            worker.close()
