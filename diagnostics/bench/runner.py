"""Taking the samples: configurations take turns, so that a slow spell of the machine falls on all of them."""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, cast

import psutil

from tokenglass.configs.schema import named
from tokenglass.diagnostics.bench import measure
from tokenglass.diagnostics.bench.handles import jobs, kl_divergence
from tokenglass.diagnostics.bench.plan import Configuration, Test
from tokenglass.diagnostics.bench.row import Row
from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.engine import Backend, Engine, EngineError, InputError, Listener, Settings, connect, ignore
from tokenglass.engine.events import Event, Notice, Progress

if TYPE_CHECKING:
    from tokenglass.engine.remote.endpoint import Endpoint

SPELL = 30.0  # seconds: longer than a shared machine's slow spells, which no load figure shows
_LOOKS = 2
_WORST_SPELL = -0.6  # a row that lost more than this share of its speed is not waiting for one to pass


class Bench:
    """`rows` is valid at any moment, so an interruption loses only the sample in hand."""

    def __init__(
        self,
        configurations: list[Configuration],
        tests: list[Test],
        *,
        warm: bool = False,
        warm_up: bool = True,
        listener: Listener = ignore,
    ) -> None:
        self._groups = [[Row(configuration, test) for test in tests] for configuration in configurations]
        self.rows = [row for group in self._groups for row in group]
        self.refusal: InputError | None = None  # the first row that failed on bad input
        self._warm, self._warm_up, self._listener = warm, warm_up or warm, listener
        self._longest = max(test.n_depth + test.n_prompt + test.n_gen for test in tests) + measure.CHECKED_TOKENS
        self._backend: Backend | None = None
        self._serving: Configuration | None = None

    def run(self, repetitions: int, rows: list[Row] | None = None, label: str = "Measuring") -> None:
        """Take more samples of these rows, by default all."""
        wanted = {id(row) for row in (self.rows if rows is None else rows)}
        turns = [self._groups[:: -1 if number % 2 else 1] for number in range(repetitions)]
        order = [row for groups in turns for group in groups for row in group if id(row) in wanted]
        for done, row in enumerate(order):
            if row.error is None:
                self._listener(Progress(label, done, len(order)))
                self._guarded(row, self._sample)

    def look_again(self, repetitions: int, loss: Callable[[Row], float | None]) -> None:
        """A slow spell passes and a regression stays. `loss` is a row's relative change while it looks too slow."""
        began = time.monotonic()
        for look in count():
            slow = [(row, change) for row in self.rows if row.error is None and (change := loss(row)) is not None]
            waiting = time.monotonic() - began < SPELL
            rows = [row for row, change in slow if look < _LOOKS or (waiting and change > _WORST_SPELL)]
            if not rows:
                return
            self.run(repetitions, rows, "Slower than the baseline; measuring again")

    def add_divergence(self) -> None:
        for row in (row for row in self.rows if row.error is None and not self._settings(row).url):
            self._listener(Progress("Comparing with the reference"))
            same = [each for each in self.rows if each.kl is not None and self._settings(each) == self._settings(row)]
            row.kl = same[0].kl if same else None
            if not same:
                self._guarded(row, self._divergence)

    def add_fidelity(self, reference: str, text: str, windows: int | None) -> None:
        """The reference is scored once. Do this first: a wrong one is then refused before the long work."""
        groups = [group for group in self._groups if not group[0].configuration.settings().url]
        with tempfile.TemporaryDirectory() as folder, Engine() as engine:
            first = groups[0][0].configuration.settings()
            arguments = reference, first, text, windows, Path(folder, "reference")
            scored = engine.call(kl_divergence.score_reference, *arguments, listener=self._notices)

            def compare(row: Row) -> None:
                row.fidelity = engine.call(
                    kl_divergence.compare, row.configuration.settings(), scored, listener=self._notices
                )
                if row.fidelity["kl"] is None:
                    row.check(measure.Sample(findings=["non_finite"], garbage=True))

            for own, *others in groups:
                self._guarded(own, compare)
                for row in others:
                    row.fidelity, row.error = own.fidelity, own.error

    def _settings(self, row: Row) -> Settings:
        return row.configuration.settings(row.test, self._longest)

    def _guarded(self, row: Row, work: Callable[[Row], None]) -> None:
        try:
            work(row)
        except (EngineError, InputError) as error:
            row.error = str(error)
            self.refusal = self.refusal or (error if isinstance(error, InputError) else None)
            self.close()

    def _notices(self, event: Event) -> None:
        if isinstance(event, Notice) or (isinstance(event, Progress) and not event.loading_model):
            self._listener(event)

    def _open(self, row: Row) -> tuple[Backend, bool]:
        """Each configuration gets a new worker, so its load time and memory are its own."""
        new = self._backend is None or self._serving is not row.configuration
        if self._backend is None or new:
            self.close()
            self._backend, self._serving = connect(self._settings(row)), row.configuration
        loaded = self._backend.load(self._notices, self._settings(row))
        if loaded.remote:
            sent = cast("Endpoint", self._backend).server.load_settings
            if own := [
                n for n in row.configuration.swept if n in named("Runtime", "Offload", "watch") and n not in sent
            ]:
                raise InputError(
                    f"{own[0]} is the server's own to set, so a sweep would compare nothing: --launch each"
                )
        for other in self.rows:
            if new and loaded.load_ms and other.configuration is row.configuration:
                other.loads.append(loaded.load_ms)
        return self._backend, new

    def _sample(self, row: Row) -> None:
        backend, new = self._open(row)
        if row.test.load:
            from tokenglass.diagnostics.bench import load

            if new:  # this loads the model, and learns which fields the server refuses
                measure.take(backend, Test(n_gen=2), self._settings(row), 0, warm=False, listener=self._listener)
            return row.add_load(load.take(cast("Endpoint", backend), row.test, self._settings(row), self._listener))
        take = partial(measure.take, backend, settings=self._settings(row), listener=self._listener)
        if self._warm_up and (not row.taken or self._warm):
            row.check(take(row.test, number=0, warm=False, check=True))
        elif self._warm_up and new:  # enough to page the weights in
            take(Test(n_gen=4), number=0, warm=False)
        before, began = _others_time(backend.pid), time.perf_counter()
        row.add(take(row.test, number=row.taken + 1, warm=self._warm))
        if not backend.remote:
            row.others.append(max(0.0, _others_time(backend.pid) - before) / (time.perf_counter() - began))
            row.parameters = row.parameters or backend.call(jobs.parameters, self._settings(row))
            row.memory = max(row.memory or 0, backend.call(jobs.peak_memory))

    def _divergence(self, row: Row) -> None:
        row.kl = figure(self._open(row)[0].call(jobs.divergence, self._settings(row)))
        if row.kl is None:
            row.check(measure.Sample(findings=["non_finite"], garbage=True))

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        self._backend = None


def _others_time(worker: int | None) -> float:
    """CPU seconds used so far by everything but this benchmark, the hypervisor's share included."""
    times, ours = psutil.cpu_times(), 0.0
    with suppress(psutil.Error):
        ours = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in {None, worker})
    return float(sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "steal")) - ours)
