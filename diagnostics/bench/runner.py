"""Taking the samples. Configurations take turns, so that a slow spell of the machine falls on all of them."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

SLOW_SPELL_SECONDS = 30.0  # longer than a shared machine's slow spells, which no load figure shows
_WORST_SPELL = -0.6  # a row that lost more than this share of its speed is not waiting for a spell to pass
_FEWEST_EXTRA_ROUNDS = 2  # in which a slow row is measured again

_PAGE_IN_WEIGHTS = Test(n_gen=4)
_FIRST_CONTACT = Test(n_gen=2)  # makes a server load its model, and shows which fields it refuses


class Bench:
    """A benchmark of every test under every configuration, with one worker or connection open at a time.

    `rows` is valid at any moment, so an interruption loses only the sample in hand. With `warm`, a sample may reuse the
    cached prompt. With `warm_up`, each test runs once before it is timed.
    """

    def __init__(
        self,
        configurations: list[Configuration],
        tests: list[Test],
        *,
        warm: bool = False,
        warm_up: bool = True,
        listener: Listener = ignore,
    ) -> None:
        self.rows: list[Row] = []
        self.refusal: InputError | None = None  # the error of the first row that failed on bad input
        self._rows_by_configuration: list[list[Row]] = []
        for configuration in configurations:
            rows = [Row(configuration, test) for test in tests]
            self._rows_by_configuration.append(rows)
            self.rows += rows
        self._warm = warm
        self._warm_up = warm_up or warm
        self._listener = listener
        self._longest = max(test.n_depth + test.n_prompt + test.n_gen for test in tests) + measure.CHECKED_TOKENS
        self._backend: Backend | None = None
        self._backend_configuration: Configuration | None = None

    def run(self, repetitions: int, rows: list[Row] | None = None, label: str = "Measuring") -> None:
        """Take more samples of these rows, by default of all."""
        order = self._sampling_order(repetitions, self.rows if rows is None else rows)
        for done, row in enumerate(order):
            if row.error is None:
                self._listener(Progress(label, done, len(order)))
                with self._errors_recorded_in(row):
                    self._take_sample(row)

    def _sampling_order(self, repetitions: int, rows: list[Row]) -> list[Row]:
        """List each row once for each repetition. Every second repetition takes the configurations in reverse."""
        wanted = {id(row) for row in rows}
        groups = list(self._rows_by_configuration)
        order = []
        for _ in range(repetitions):
            for group in groups:
                order += [row for row in group if id(row) in wanted]
            groups.reverse()
        return order

    def remeasure_slow_rows(self, repetitions: int, loss: Callable[[Row], float | None]) -> None:
        """Sample the rows that look too slow until a slow spell would have passed. A regression outlasts it.

        `loss` gives a row's relative change in speed while it looks too slow, and otherwise None.
        """
        began = time.monotonic()
        for rounds_done in count():
            spell_may_last = time.monotonic() - began < SLOW_SPELL_SECONDS
            slow_rows = []
            for row in self.rows:
                change = loss(row) if row.error is None else None
                if change is None:
                    continue
                may_be_in_a_spell = spell_may_last and change > _WORST_SPELL
                if rounds_done < _FEWEST_EXTRA_ROUNDS or may_be_in_a_spell:
                    slow_rows.append(row)
            if not slow_rows:
                return
            self.run(repetitions, slow_rows, "Slower than the baseline; measuring again")

    def add_cpu_kl(self) -> None:
        """For --kl, give each local row its KL from the CPU reference. Rows with the same settings share one figure."""
        for row in self.rows:
            settings = self._settings(row)
            if row.error is not None or settings.url:
                continue
            self._listener(Progress("Comparing with the reference"))
            measured = [other for other in self.rows if other.kl is not None and self._settings(other) == settings]
            if measured:
                row.kl = measured[0].kl
                continue
            with self._errors_recorded_in(row):
                row.kl = figure(self._open(row).call(jobs.kl_from_cpu_reference, settings))
                if row.kl is None:
                    row.mark_non_finite()

    def add_kl_base(self, reference: str, text: str, most_windows: int | None) -> None:
        """For --kl-base, give each local configuration its KL from a reference, which is scored once.

        Call this before `run`, so that a wrong reference is refused before the long work.
        """
        local_groups = [rows for rows in self._rows_by_configuration if not rows[0].configuration.settings().url]
        with tempfile.TemporaryDirectory() as folder, Engine() as engine:
            scored_reference = engine.call(
                kl_divergence.score_reference,
                reference,
                local_groups[0][0].configuration.settings(),
                text,
                most_windows,
                Path(folder, "reference"),
                listener=self._pass_on,
            )
            for first, *others in local_groups:
                with self._errors_recorded_in(first):
                    settings = first.configuration.settings()
                    figures = engine.call(kl_divergence.compare, settings, scored_reference, listener=self._pass_on)
                    first.kl_base_figures = figures
                    if figures["kl"] is None:
                        first.mark_non_finite()
                for row in others:
                    row.kl_base_figures = first.kl_base_figures
                    row.error = first.error

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        self._backend = None

    def _settings(self, row: Row) -> Settings:
        return row.configuration.settings(row.test, self._longest)

    @contextmanager
    def _errors_recorded_in(self, row: Row) -> Iterator[None]:
        """Let a failure end only this row. The next row gets a new backend."""
        try:
            yield
        except (EngineError, InputError) as error:
            row.error = str(error)
            if isinstance(error, InputError) and self.refusal is None:
                self.refusal = error
            self.close()

    def _pass_on(self, event: Event) -> None:
        """Give the listener notices, and any progress but that of loading a model."""
        if isinstance(event, Notice) or (isinstance(event, Progress) and not event.loading_model):
            self._listener(event)

    def _is_open(self, configuration: Configuration) -> bool:
        return self._backend is not None and self._backend_configuration is configuration

    def _open(self, row: Row) -> Backend:
        """Load the row's model. Each configuration gets a new worker, so that its load time and memory are its own."""
        configuration = row.configuration
        is_new = not self._is_open(configuration)
        if is_new:
            self.close()
            self._backend = connect(self._settings(row))
            self._backend_configuration = configuration
        assert self._backend
        loaded = self._backend.load(self._pass_on, self._settings(row))
        if loaded.remote:
            _refuse_sweep_of_server_settings(configuration, cast("Endpoint", self._backend))
        if is_new and loaded.load_ms:
            for other in self.rows:
                if other.configuration is configuration:
                    other.load_ms.append(loaded.load_ms)
        return self._backend

    def _take_sample(self, row: Row) -> None:
        """Add one sample to the row, after whatever warm-up it needs."""
        is_new = not self._is_open(row.configuration)
        backend = self._open(row)
        settings = self._settings(row)
        if row.test.load:
            from tokenglass.diagnostics.bench import load

            if is_new:
                measure.take(backend, _FIRST_CONTACT, settings, number=0, listener=self._listener)
            row.add_load(load.measure_load(cast("Endpoint", backend), row.test, settings, self._listener))
            return

        if self._warm_up and (not row.taken or self._warm):
            warm_up = measure.take(backend, row.test, settings, number=0, check=True, listener=self._listener)
            row.add_findings(warm_up)
        elif self._warm_up and is_new:
            measure.take(backend, _PAGE_IN_WEIGHTS, settings, number=0, listener=self._listener)
        self._take_timed_sample(row, backend, settings)

    def _take_timed_sample(self, row: Row, backend: Backend, settings: Settings) -> None:
        """Add a sample to the row, and for a local model, how busy the machine was and how much memory it took."""
        others_before = _cpu_seconds_of_others(backend.pid)
        began = time.perf_counter()
        sample = measure.take(backend, row.test, settings, row.taken + 1, warm=self._warm, listener=self._listener)
        row.add(sample)
        if backend.remote:
            return
        used_by_others = max(0.0, _cpu_seconds_of_others(backend.pid) - others_before)
        row.other_load.append(used_by_others / (time.perf_counter() - began))
        if not row.parameter_count:
            row.parameter_count = backend.call(jobs.parameter_count, settings)
        row.peak_memory = max(row.peak_memory or 0, backend.call(jobs.peak_memory))


def _refuse_sweep_of_server_settings(configuration: Configuration, endpoint: "Endpoint") -> None:
    """Raise InputError if a swept setting is one that no request to this server can change."""
    for name in configuration.swept:
        if name in named("Runtime", "Offload", "watch") and name not in endpoint.server.load_settings:
            raise InputError(f"{name} is the server's own to set, so a sweep would compare nothing: --launch each")


def _cpu_seconds_of_others(worker_pid: int | None) -> float:
    """The CPU time that everything but this benchmark has used so far, the hypervisor's share included."""
    times = psutil.cpu_times()
    total: float = sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "steal"))
    try:
        benchmark = _cpu_seconds(psutil.Process())
        if worker_pid is not None:
            benchmark += _cpu_seconds(psutil.Process(worker_pid))
    except psutil.Error:
        benchmark = 0.0
    return total - benchmark


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
