"""The table of an endpoint's checks, what each needs, and what an error in one proves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import cast

from tokenglass.diagnostics.compare.reference import OWN_REPLIES, SAME_FILE, Basis
from tokenglass.diagnostics.doctor.chat import reasoning, tools, vision
from tokenglass.diagnostics.doctor.chat.asker import Asker
from tokenglass.diagnostics.doctor.endpoint import embedding, length, projector, reference, sampler, state, text
from tokenglass.diagnostics.doctor.endpoint.probe import Probe
from tokenglass.diagnostics.doctor.result import Result, Suite, group, group_of
from tokenglass.engine import Backend, InputError, Interrupted, Listener, Reply, Request, Settings
from tokenglass.engine.events import Event, Progress
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import Refused

Check = Callable[[Probe], Result]

_NEED_GREEDY_REPLIES = ("sampler", "state", "backend", "detokenizer.stream", "vision.state")  # groups and ids
_NOT_READY = (401, 403, 404, 429, 503)  # HTTP statuses; before any reply, they show no fault of the server


def _asker(probe: Probe) -> Asker:
    """The client of the checks in `chat`, which sends its requests through the probe."""

    def send(request: Request) -> Reply:
        return probe.once(request.messages, request.settings, stream=request.stream).reply

    return Asker(probe.endpoint, probe.settings, send, probe.should_see)


def _through_probe(chat_checks: Mapping[str, Callable[[Asker], Result]]) -> dict[str, Check]:
    """Checks from `chat`, made to take a probe as the others do."""

    def adapt(check: Callable[[Asker], Result]) -> Check:
        return lambda probe: check(probe.shared(_asker))

    return {name: adapt(check) for name, check in chat_checks.items()}


# State comes first, because a server with stale input is right only once. Long prompts come late: they may crash it.
CHECKS: dict[str, Check] = {
    **group("state", state.repeat, state.isolation),
    **group("quality", text.short_replies),
    **group("detokenizer", text.split_characters, text.dropped_characters, text.markers, text.mojibake, text.stream),
    **group("template", text.special_tokens),
    **group("sampler", sampler.greedy, sampler.seed, sampler.max_tokens, sampler.stop, sampler.penalties),
    **_through_probe(tools.CHECKS),
    **_through_probe(reasoning.CHECKS),
    **group("vision", projector.projector, projector.finite, projector.state),
    **_through_probe(vision.CHECKS),
    **group("backend", reference.reference),
    **group("length", length.sweep, length.truncation),
    **group("embedding", embedding.batch, embedding.long_input),
    **group("state", state.lasting),
}


class _EndpointSuite(Suite):
    def __init__(self, probe: Probe) -> None:
        self.names = list(CHECKS)
        self._probe = probe

    def run(self, name: str, listener: Listener) -> Result:
        self._probe.listener = listener
        return CHECKS[name](self._probe)

    def basis(self, name: str) -> Basis:
        return SAME_FILE if name == "backend.reference" else OWN_REPLIES

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        """Checks that compare replies need a server that takes a temperature, and those of images one that sees."""
        refused_fields = [field for field, _ in self._probe.endpoint.refusals.fields]
        if "temperature" in refused_fields and name.startswith(_NEED_GREEDY_REPLIES):
            return "The server takes no temperature, so its replies cannot be made greedy."
        if group_of(name) == "vision" and name != "vision.projector":
            takes_images = run("vision.projector")
            if takes_images.status == "fail":
                return takes_images
            if takes_images.status == "warn":
                return "No image reaches the model."
            if takes_images.status == "skip":
                return takes_images.summary
        return None

    def verdict(self, name: str, error: Exception) -> Result | None:
        """A request that fails also fails its check. Bad input, or a server that was never ready, ends them all."""
        never_ready = isinstance(error, Refused) and error.status in _NOT_READY and not self._probe.answered
        if never_ready or isinstance(error, InputError):
            raise error
        return Result("fail", f"A request failed: {error}.", {"error": str(error)}, "See the server's log.")


@contextmanager
def open_suite(
    backend: Backend,
    settings: Settings,
    listener: Listener,
    *,
    quick: bool,
    reference_model: str | None,
    expects_vision: bool,
) -> Iterator[Suite]:
    """The checks of an endpoint, ready to run. A cancel ends the `with` block without an error.

    `reference_model` is a local model to score the replies. `expects_vision` says that the user expects the server to
    take images.
    """

    def report_progress(event: Event) -> None:
        if isinstance(event, Progress):
            listener(event)

    with suppress(Interrupted), backend.cancellable() as cancellation, ExitStack() as stack:
        probe = Probe(cast(Endpoint, backend), settings, quick, listener, cancellation)
        if expects_vision:
            probe.should_see = True
        stack.enter_context(probe.stack)
        if reference_model:
            probe.reference = stack.enter_context(reference.open_reference(reference_model, settings))
            stack.enter_context(cancellation.on_cancel(probe.reference.cancel))
            probe.reference.load(report_progress)
        yield _EndpointSuite(probe)
