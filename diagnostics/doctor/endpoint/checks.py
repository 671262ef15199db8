"""The table of an endpoint's checks, and what an error in one proves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import cast

from tokenglass.diagnostics.doctor.chat import reasoning, tools, vision
from tokenglass.diagnostics.doctor.chat.asker import Asker
from tokenglass.diagnostics.doctor.endpoint import embedding, length, projector, sampler, state, text
from tokenglass.diagnostics.doctor.endpoint import reference as referee
from tokenglass.diagnostics.doctor.endpoint.probe import Probe, Result
from tokenglass.diagnostics.doctor.result import Suite, group
from tokenglass.engine import Backend, InputError, Interrupted, Listener, Settings
from tokenglass.engine.events import Progress
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import Refused


def _asker(probe: Probe) -> Asker:
    return Asker(
        probe.endpoint,
        probe.settings,
        lambda asked: probe.once(asked.messages, asked.settings, asked.stream).reply,
        probe.should_see,
    )


def _asking(check: Callable[[Asker], Result]) -> Callable[[Probe], Result]:
    return lambda probe: check(probe.shared(_asker))


# State comes first, because a server with stale input is right only once. Long prompts come late: they may crash it.
CHECKS: dict[str, Callable[[Probe], Result]] = {
    **group("state", state.repeat, state.isolation),
    **group("quality", text.short_replies),
    **group("detokenizer", text.split_characters, text.dropped_characters, text.markers, text.mojibake, text.stream),
    **group("template", text.special_tokens),
    **group("sampler", sampler.greedy, sampler.seed, sampler.max_tokens, sampler.stop, sampler.penalties),
    **{name: _asking(check) for name, check in (tools.CHECKS | reasoning.CHECKS).items()},
    **group("vision", projector.projector, projector.finite, projector.state),
    **{name: _asking(check) for name, check in vision.CHECKS.items()},
    "backend.reference": referee.check,
    **group("length", length.sweep, length.truncation),
    **group("embedding", embedding.batch, embedding.long_input),
    **group("state", state.lasting),
}


class _Remote(Suite):
    def __init__(self, probe: Probe) -> None:
        self.names, self._probe = list(CHECKS), probe

    def run(self, name: str, listener: Listener) -> Result:
        self._probe.listener = listener
        return CHECKS[name](self._probe)

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        refused = [key for key, _ in self._probe.endpoint.refusals.fields]
        if "temperature" in refused and name.startswith(
            ("sampler", "state", "backend", "detokenizer.stream", "vision.state")
        ):
            return "The server takes no temperature, so its replies cannot be made greedy."
        if (
            name.startswith("vision")
            and name != "vision.projector"
            and (first := run("vision.projector")).status != "pass"
        ):
            return (
                first
                if first.status == "fail"
                else "No image reaches the model."
                if first.status == "warn"
                else first.summary
            )
        return None

    def verdict(self, name: str, error: Exception) -> Result | None:
        unready = isinstance(error, Refused) and not self._probe.answered and error.status in (401, 403, 404, 429, 503)
        if unready or isinstance(error, InputError):
            raise error
        return Result("fail", f"A request failed: {error}.", {"error": str(error)}, "See the server's log.")


@contextmanager
def opened(
    backend: Backend, settings: Settings, quick: bool, given: str | None, listener: Listener, seeing: bool = False
) -> Iterator[Suite]:
    """`given` is a local model to score the replies. A cancel ends the results without an error.

    `seeing` says that the user expects the server to take images.
    """
    with suppress(Interrupted), backend.cancellable() as cancellation, ExitStack() as stack:
        probe = Probe(cast(Endpoint, backend), settings, quick, listener, cancellation)
        probe.should_see |= seeing
        stack.enter_context(probe.stack)
        if given:
            probe.reference = stack.enter_context(referee.engine(given, settings))
            stack.enter_context(cancellation.calling(probe.reference.cancel))
            probe.reference.load(lambda event: isinstance(event, Progress) and listener(event))
        yield _Remote(probe)
