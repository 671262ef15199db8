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
from tokenglass.engine.request import Cancellation, Image, Request
from tokenglass.engine.text.preview import Preview
from tokenglass.engine.worker.handles import generation, jobs


class Engine(Backend):
    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        super().__init__(settings, **values)
        self._worker: Worker | None = None
        self._busy = threading.Lock()
        self._owner: int | None = None
        self._shown: list[Image] = []
        self._shown_to: Worker | None = None

    @property
    def pid(self) -> int | None:
        worker = self._worker
        return worker.pid if worker and worker.alive else None

    def start(self) -> Worker:
        """Start the worker now, so that it imports llama.cpp while the caller does something else."""
        if not (self._worker and self._worker.alive):
            self.close()
            self._worker = new_worker()
        return self._worker

    def _run(
        self, job: Callable[..., Any], arguments: tuple[Any, ...], asked: Cancellation
    ) -> Generator[Event, None, Any]:
        if self._owner == threading.get_ident():
            raise RuntimeError("finish or close the engine's running stream before the next call")
        with self._busy, self.cancellable() as cancellation, asked.calling(cancellation.cancel):
            self._owner = threading.get_ident()
            try:
                self.start().settle()
                cancellation.check()
                if self._shown and self._shown_to is not self.start():  # a new worker knows none
                    yield from self.start().run(job_name(jobs.show), (self._shown,), self.interval, cancellation)
                    self._shown_to = self._worker
                return (yield from self.start().run(job_name(job), arguments, self.interval, cancellation))
            finally:
                self._owner = None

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
        heard = listener is not ignore  # notices that nobody would hear wait for the first reply
        return self.call(jobs.load, settings or self.settings, heard, listener=listener)

    def generate(self, request: Request) -> Events:
        last, job = 0.0, generation.generate
        try:
            with closing(self._run(job, (request,), request.cancellation)) as events:
                for event in events:
                    last = event.time if isinstance(event, Token) else last
                    yield event
        except Interrupted:
            yield Done("cancelled", last)

    def show(self, images: Iterable[Image]) -> None:
        self._shown, self._shown_to = [image for image in images if image.data], None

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
        if worker := self._worker:
            worker.kill()
        self.cancel()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
