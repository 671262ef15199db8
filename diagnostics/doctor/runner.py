"""Running the checks, so that one that crashes the worker fails alone."""

import time
from collections.abc import Iterator, Sequence
from functools import cache

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.doctor.result import Result, selected
from tokenglass.engine import Backend, Engine
from tokenglass.engine.base import Listener, ignore
from tokenglass.engine.events import Event, Progress

_JOBS = "tokenglass.diagnostics.doctor.checks"
_GENERATION = ("template", "quality", "length", "state", "backend", "sampler")
_USER_SETTINGS = ("length", "state", "backend", "sampler")


def examine(
    backend: Backend,
    settings: Settings,
    only: Sequence[str] = (),
    quick: bool = False,
    listener: Listener = ignore,
    *,
    tokenizer: str | None = None,
    reference: str | None = None,
) -> Iterator[Result]:
    """Each check's result as it finishes. An endpoint gets the black-box checks instead."""
    if not isinstance(backend, Engine):
        from tokenglass.diagnostics.blackbox import runner as blackbox
        from tokenglass.engine.remote.endpoint import Endpoint

        assert isinstance(backend, Endpoint)
        yield from blackbox.examine(backend, settings, only, quick, reference, listener)
        return
    names = selected(backend.call(f"{_JOBS}:begin", settings, listener=listener), only)

    @cache
    def run(name: str) -> Result:
        label = f"{name} ({names.index(name) + 1} of {len(names)})" if name in names else name

        def report(event: Event) -> None:
            if isinstance(event, Progress) and event.label != "Loading the model":
                listener(Progress(f"{label}: {event.label}", event.done, event.total))

        listener(Progress(label))
        began = time.perf_counter()
        try:
            result: Result = backend.call(f"{_JOBS}:run", name, settings, quick, tokenizer, listener=report)
        except (EngineError, InputError) as error:
            if isinstance(error, InputError) and name in ("backend.loads", "tokenizer.agreement"):
                raise  # the user's own flags are at fault
            advice = "The check could not finish. If the engine died, try --device none and -fa off."
            result = Result("fail", str(error), {"error": str(error)}, advice)
        result.id, result.seconds = name, round(time.perf_counter() - began, 2)
        return result

    def blocker(name: str) -> Result | None:
        """The failed check without which this one cannot run."""
        group = name.split(".")[0]
        needs = ["file.structure", *(["file.loads"] if group not in ("file", "weights") else [])]
        if group in _USER_SETTINGS:
            needs.append("backend.loads")
        for needed in needs:
            if needed == "backend.loads" and not run("file.loads").evidence["generates"]:
                break
            if needed != name and run(needed).status == "fail":
                return run(needed)
        return None

    reported = set(names)
    for name in names:
        if failed := blocker(name):
            if failed.id not in reported:  # --only must not hide why nothing ran
                reported.add(failed.id)
                yield failed
            yield Result("skip", f"It cannot run, because {failed.id} failed.", id=name)
        elif name.startswith(_GENERATION) and not run("file.loads").evidence["generates"]:
            yield Result("skip", "The model is an encoder: it generates no text.", id=name)
        else:
            yield run(name)
