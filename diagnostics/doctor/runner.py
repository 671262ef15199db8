"""Running the checks of a local model or a server, so that one that breaks takes no other with it."""

import time
from collections.abc import Iterator, Sequence

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.diagnostics.doctor.suite import Obstacle, Suite
from tokenglass.diagnostics.doctor.table import Check, Target
from tokenglass.diagnostics.doctor.time_left import TimeLeft
from tokenglass.engine import Message, structured
from tokenglass.engine.backend import Backend, Listener, ignore
from tokenglass.engine.errors import ContextFull, InternalError, Interrupted
from tokenglass.engine.events import Event, Progress
from tokenglass.engine.request import Cancellation


def examine(
    backend: Backend,
    settings: Settings,
    only: Sequence[str] = (),
    quick: bool = False,
    listener: Listener = ignore,
    *,
    tokenizer: str | None = None,
    reference: str | None = None,
    original: str | None = None,
    ids: list[int] | None = None,
    messages: Sequence[Message] = (),
    remembered: bool = False,
) -> Iterator[Result]:
    """Each check's result as it finishes. `could_not_finish` marks one that broke off through no fault of its subject.

    `original` adds that group of checks, which also try the user's own `ids` and `messages` if those are given. With
    `remembered`, a result on the model's file may come from an earlier examination.
    """
    if (reference and not backend.remote) or (tokenizer and backend.remote):
        raise InputError("--reference goes with --url, and --tokenizer with a local model")
    if original and backend.remote:
        raise InputError("--original goes with a local model; a server's file can be checked with -m")
    target: Target = "server" if backend.remote else "local"
    checks = table.selected(target, only, has_original=bool(original))
    settings = settings.changed(structured.NONE)  # the checks bring their own

    with backend.cancellable() as cancellation:
        if backend.remote:
            from tokenglass.diagnostics.doctor.server_suite import open_suite

            expects_vision = any(table.group_of(name) == "vision" for name in only)
            with open_suite(
                backend,
                settings,
                listener,
                cancellation,
                quick=quick,
                reference_model=reference,
                expects_vision=expects_vision,
            ) as suite:
                yield from _Examination(suite, target, checks, listener, cancellation).results()
        else:
            from tokenglass.diagnostics.doctor.local_suite import LocalSuite, Options

            options = Options(quick, tokenizer, original, ids, list(messages), remembered)
            suite = LocalSuite(backend, settings, options, listener)
            yield from _Examination(suite, target, checks, listener, cancellation).results()


class _Examination:
    """One run of some checks. Each runs at most once, and so does any other that they need."""

    def __init__(
        self, suite: Suite, target: Target, checks: list[Check], listener: Listener, cancellation: Cancellation
    ) -> None:
        self._suite = suite
        self._target = target
        self._checks = checks
        self._listener = listener
        self._cancellation = cancellation
        self._time_left = TimeLeft(checks)
        self._results: dict[str, Result] = {}
        self._position = 0  # of the check whose turn it is

    def results(self) -> Iterator[Result]:
        """The result of each check. One that --only leaves out comes too, if it is why others cannot run."""
        reported = {check.id for check in self._checks}
        for position, check in enumerate(self._checks):
            self._position = position
            obstacle = self._obstacle(check)
            if obstacle is None:
                yield self._result_of(check.id)
            elif isinstance(obstacle, str):
                yield Result("skip", obstacle, id=check.id)
            else:
                if obstacle.id not in reported:
                    reported.add(obstacle.id)
                    yield obstacle
                outcome = "could not finish" if obstacle.could_not_finish else "failed"
                yield Result("skip", f"It cannot run, because {obstacle.id} {outcome}.", id=check.id)

    def _obstacle(self, check: Check) -> Obstacle | None:
        """What stands in the way of the first of a check's needs that is not met."""
        for need in check.needs:
            obstacle = self._suite.obstacle(need, self._result_of)
            if obstacle is not None:
                return obstacle
        return None

    def _result_of(self, check_id: str) -> Result:
        if check_id not in self._results:
            self._results[check_id] = self._run(table.check(check_id, self._target))
        return self._results[check_id]

    def _run(self, check: Check) -> Result:
        """Run a check, and fill in what its result does not know of itself."""
        self._cancellation.check()
        place = f"{self._position + 1} of {len(self._checks)}{self._time_left.describe(check)}"
        label = f"{check.id} ({place})"

        def report_progress(event: Event) -> None:
            if isinstance(event, Progress) and not event.loading_model:
                self._listener(Progress(f"{label}: {event.label}", event.done, event.total, check=label))

        self._listener(Progress(label, check=label))
        began = time.perf_counter()
        result = self._attempt(check, report_progress)
        result.id = check.id
        result.seconds = round(time.perf_counter() - began, 3)
        if result.status == "skip":
            return result
        result.reference = check.reference.name
        result.blind_to = check.reference.blind_to
        if not result.remembered:
            self._time_left.record(check, result.seconds)
        return result

    def _attempt(self, check: Check, listener: Listener) -> Result:
        """The result of a check, or of the error that ends it."""
        try:
            return self._suite.run(check, listener)
        except Inconclusive as reason:
            return Result("skip", str(reason))
        except ContextFull as error:
            return Result("skip", f"The context is too small for this check: {error}.", advice="Raise -c.")
        except Interrupted:
            raise
        except InternalError as error:
            return _unfinished(error)
        except (EngineError, InputError) as error:
            return self._suite.verdict(check, error) or _unfinished(error)
        except Exception as error:
            return _unfinished(InternalError.of(error))


def _unfinished(error: Exception) -> Result:
    return Result("skip", f"{error}.", {"error": str(error)})
