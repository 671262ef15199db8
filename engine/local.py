"""A model on this machine, in a worker process that is started, and started again, as needed."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from tokenglass.configs.schema import Settings
from tokenglass.engine.base import Backend, Listener, ignore
from tokenglass.engine.events import Done, Event, Loaded, Step, Token
from tokenglass.engine.preview import Preview
from tokenglass.engine.process import Interrupted, Worker, new_worker
from tokenglass.engine.request import Request

_JOBS = "tokenglass.engine.jobs"


class Engine(Backend):
    interval = 0.1  # seconds between groups of events; the times inside them are exact

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        super().__init__(settings, **values)
        self._worker: Worker | None = None
        self._busy = threading.Lock()
        self._owner: int | None = None

    @property
    def pid(self) -> int | None:
        """The worker's process id, while it runs."""
        worker = self._worker
        return worker.pid if worker and worker.alive else None

    def start(self) -> Worker:
        """Start the worker now, so that it imports llama.cpp while the caller does something else."""
        if not (self._worker and self._worker.alive):
            self.close()
            self._worker = new_worker()
        return self._worker

    def _run(self, job: str, *arguments: Any) -> Generator[Event, None, Any]:
        if self._owner == threading.get_ident():
            raise RuntimeError("finish or close the engine's running stream before the next call")
        with self._busy:
            self._owner = threading.get_ident()
            try:
                return (yield from self.start().run(job, arguments, self.interval))
            finally:
                self._owner = None

    def call(self, job: str | Callable[..., Any], *arguments: Any, listener: Listener = ignore) -> Any:
        """Run `job(host, *arguments)` in the worker. As "module:function", the job need not be imported here.

        Raises Interrupted if it is cancelled.
        """
        name = job if isinstance(job, str) else f"{job.__module__}:{job.__name__}"
        with closing(self._run(name, *arguments)) as events:
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    return end.value
                listener(event)

    def load(self, listener: Listener = ignore) -> Loaded:
        loaded: Loaded = self.call(f"{_JOBS}:load", self.settings, listener=listener)
        return loaded

    def generate(
        self, request: Request, history: list[Step] | None = None, cached: int | None = None
    ) -> Generator[Event, None, None]:
        """With a trace's `history` and `cached`, the request meets the state that it met then."""
        last = 0.0
        try:
            with closing(self._run("tokenglass.engine.generation:generate", request, history, cached)) as events:
                for event in events:
                    last = event.time if isinstance(event, Token) else last
                    yield event
        except Interrupted:
            yield Done("cancelled", last)

    def preview(self, request: Request) -> Preview:
        preview: Preview = self.call(f"{_JOBS}:preview", request)
        return preview

    def count(self, text: str) -> int:
        """Tokens in a text, without the template's."""
        return int(self.call(f"{_JOBS}:count", self.settings, text))

    def device_memory(self) -> dict[str, tuple[int, int]]:
        """Free and total bytes, now, of each device in use."""
        return dict(self.call(f"{_JOBS}:device_memory")) if self.pid else {}

    def reset(self) -> None:
        if self.pid:
            self.call(f"{_JOBS}:reset")

    def cancel(self) -> None:
        if worker := self._worker:
            worker.cancel()

    def kill(self) -> None:
        """End a call that does not answer `cancel`, at the price of loading the model again."""
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
