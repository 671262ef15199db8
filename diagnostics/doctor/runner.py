"""Running the checks of a local model or an endpoint, so that one that breaks takes no other with it."""

import time
from collections.abc import Iterator, Sequence
from functools import cache

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, Suite, selected
from tokenglass.diagnostics.doctor.time_left import TimeLeft
from tokenglass.engine import structured
from tokenglass.engine.backend import Backend, Listener, ignore
from tokenglass.engine.errors import ContextFull, InternalError, Interrupted
from tokenglass.engine.events import Event, Progress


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
) -> Iterator[Result]:
    """Each check's result as it finishes. `could_not_finish` marks one that broke off through no fault of its subject.

    `original` adds that group of checks, which run `ids` if they are given.
    """
    settings = settings.changed(structured.NONE)  # the checks bring their own
    if (reference and not backend.remote) or (tokenizer and backend.remote):
        raise InputError("--reference goes with --url, and --tokenizer with a local model")
    if backend.remote:
        from tokenglass.diagnostics.doctor.endpoint import checks

        if original:
            raise InputError("--original goes with a local model; a server's file can be checked with -m")
        expects_vision = any(name.startswith("vision") for name in only)
        opening = checks.open_suite(
            backend, settings, listener, quick=quick, reference_model=reference, expects_vision=expects_vision
        )
    else:
        from tokenglass.diagnostics.doctor import local_suite as local

        if not original and any(name.startswith("original") for name in only):
            raise InputError("the original checks need --original REPO or --original FOLDER")
        opening = local.open_suite(backend, settings, quick, tokenizer, listener, original, ids)

    with backend.cancellable() as cancellation, opening as suite:
        time_left = TimeLeft(names := selected(suite.names, only))

        @cache
        def run(name: str) -> Result:
            cancellation.check()
            done, began = names.index(name) if name in names else 0, time.perf_counter()

            check = f"{name} ({done + 1} of {len(names)}{time_left.describe(name)})"

            def report(event: Event) -> None:
                if isinstance(event, Progress) and not event.loading_model:
                    listener(Progress(f"{check}: {event.label}", event.done, event.total, check=check))

            listener(Progress(check, check=check))
            result = _attempt(suite, name, report)
            result.id, result.seconds = name, round(time.perf_counter() - began, 3)
            if result.status != "skip":
                time_left.record(name, result.seconds)
                result.reference, result.blind_to = suite.basis(name)
            return result

        reported = set(names)
        for name in names:
            if not (needed := suite.blocker(name, run)):
                yield run(name)
            elif isinstance(needed, str):
                yield Result("skip", needed, id=name)
            else:
                if needed.id not in reported:  # --only must not hide why nothing ran
                    reported.add(needed.id)
                    yield needed
                what = "could not finish" if needed.could_not_finish else "failed"
                yield Result("skip", f"It cannot run, because {needed.id} {what}.", id=name)


def _attempt(suite: Suite, name: str, listener: Listener) -> Result:
    try:
        return suite.run(name, listener)
    except Inconclusive as reason:
        return Result("skip", str(reason))
    except ContextFull as error:
        return Result("skip", f"The context is too small for this check: {error}.", advice="Raise -c.")
    except Interrupted:
        raise
    except Exception as error:
        cause = error if isinstance(error, EngineError | InputError) else InternalError.of(error)
        verdict = None if isinstance(cause, InternalError) else suite.verdict(name, cause)
        return verdict or Result("skip", f"{cause}.", {"error": str(cause)})
