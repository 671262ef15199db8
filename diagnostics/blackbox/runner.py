"""The table of black-box checks, and running them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress

from tokenglass.configs.errors import EngineError
from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.blackbox import embedding, length, sampler, state, text
from tokenglass.diagnostics.blackbox import reference as referee
from tokenglass.diagnostics.blackbox.probe import Inconclusive, Probe
from tokenglass.diagnostics.doctor.result import Result, selected
from tokenglass.engine.base import Listener, ignore
from tokenglass.engine.events import Progress
from tokenglass.engine.process import Interrupted
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import Refused

Check = Callable[[Probe], Result]

# State comes first, because a server with stale input is right only once. Long prompts come late: they may crash it.
CHECKS: dict[str, Check] = {
    "state.repeat": state.repeat,
    "state.isolation": state.isolation,
    "quality.short_replies": text.short_replies,
    "detokenizer.split_characters": text.split_characters,
    "detokenizer.dropped_characters": text.dropped_characters,
    "detokenizer.markers": text.markers,
    "detokenizer.mojibake": text.mojibake,
    "detokenizer.stream": text.stream,
    "template.special_tokens": text.special_tokens,
    "sampler.greedy": sampler.greedy,
    "sampler.seed": sampler.seed,
    "sampler.max_tokens": sampler.max_tokens,
    "sampler.stop": sampler.stop,
    "sampler.penalties": sampler.penalties,
    "backend.reference": referee.check,
    "length.sweep": length.sweep,
    "length.truncation": length.truncation,
    "embedding.batch": embedding.batch,
    "embedding.long_input": embedding.long_input,
    "state.lasting": state.lasting,
}


def examine(
    endpoint: Endpoint,
    settings: Settings,
    only: Sequence[str] = (),
    quick: bool = False,
    reference: str | None = None,
    listener: Listener = ignore,
) -> Iterator[Result]:
    """Each check's result as it comes, until `endpoint.cancel()`.

    Raises EngineError if the server cannot be reached, refuses the key or the model, or is not ready.
    """
    ids = selected(CHECKS, only)
    with suppress(Interrupted), ExitStack() as stack:
        probe = Probe(endpoint, settings, quick, listener)
        if reference:
            probe.reference = stack.enter_context(referee.engine(reference, settings))
            probe.reference.load(probe.relay)
        for done, name in enumerate(ids):
            probe.proceed()
            probe.progress, began = Progress(name, done, len(ids)), time.perf_counter()
            listener(probe.progress)
            result = _run(CHECKS[name], probe)
            result.id, result.seconds = name, round(time.perf_counter() - began, 3)
            yield result


def _run(check: Check, probe: Probe) -> Result:
    try:
        return check(probe)
    except Inconclusive as reason:
        return Result("skip", str(reason))
    except EngineError as error:
        if isinstance(error, Refused) and not probe.answered and error.status in (401, 403, 404, 429, 503):
            raise
        return Result("fail", f"A request failed: {error}.", {"error": str(error)}, "See the server's log.")
