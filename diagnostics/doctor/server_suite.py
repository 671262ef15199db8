"""A server's checks: what they need of it, and what an error in one proves."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint.checks import FUNCTIONS
from tokenglass.diagnostics.doctor.endpoint.reference import open_reference
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.diagnostics.doctor.suite import Obstacle, ResultOf, Suite, obstacle_in
from tokenglass.diagnostics.doctor.table import Check, Need
from tokenglass.engine import Backend, InputError, Interrupted, Listener, Settings
from tokenglass.engine.events import Event, Progress
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.request import Cancellation

_NOT_READY = (401, 403, 404, 429, 503)  # HTTP statuses; before any reply, they show no fault of the server
_NEVER_GREEDY = "The server takes no temperature, so its replies cannot be made greedy."


class _ServerSuite(Suite):
    def __init__(self, client: Client) -> None:
        self._client = client

    def run(self, check: Check, listener: Listener) -> Result:
        self._client.listener = listener
        self._client.last_failed = ""
        sent_before = len(self._client.sent)
        result = FUNCTIONS[check.id](self._client)
        if Need.GREEDY_REPLIES in check.needs and self._refuses_temperature:  # this check was the first to ask
            raise Inconclusive(_NEVER_GREEDY)
        if result.status != "fail":
            result.reproduce = None
        elif not result.reproduce:  # a check that singles out no request rests on all that it sent
            result.reproduce = "\n".join(self._client.sent[sent_before:])
        return result

    @property
    def _refuses_temperature(self) -> bool:
        return any(field == "temperature" for field, _ in self._client.endpoint.refusals.fields)

    def obstacle(self, need: Need, result_of: ResultOf) -> Obstacle | None:
        match need:
            case Need.GREEDY_REPLIES if self._refuses_temperature:
                return _NEVER_GREEDY
            case Need.IMAGES:
                takes_images = result_of("vision.projector")
                if takes_images.status == "warn":
                    return "No image reaches the model."
                return obstacle_in(takes_images)
        return None

    def verdict(self, check: Check, error: Exception) -> Result | None:
        """A request that fails also fails its check. Bad input, or a server that was never ready, ends them all."""
        never_ready = isinstance(error, Refused) and error.status in _NOT_READY and not self._client.answered
        if never_ready or isinstance(error, InputError):
            raise error
        reproduce = self._client.last_failed or self._client.endpoint.last_curl()
        return Result("fail", f"A request failed: {error}.", {"error": str(error)}, "See the server's log.", reproduce)


@contextmanager
def open_suite(
    backend: Backend,
    settings: Settings,
    listener: Listener,
    cancellation: Cancellation,
    *,
    quick: bool,
    reference_model: str | None,
    expects_vision: bool,
) -> Iterator[Suite]:
    """The checks of a server, ready to run. A cancel ends the `with` block without an error.

    `reference_model` is a local model to score the replies. `expects_vision` says that the user expects the server to
    take images.
    """

    def report_progress(event: Event) -> None:
        if isinstance(event, Progress):
            listener(event)

    client = Client(backend, settings, quick=quick, cancellation=cancellation, expects_vision=expects_vision)
    with suppress(Interrupted), client.resources as resources:
        _ = client.loaded  # a server that cannot be reached is an error, and no check's failure
        if reference_model:
            client.reference = resources.enter_context(open_reference(reference_model, settings))
            resources.enter_context(cancellation.on_cancel(client.reference.cancel))
            client.reference.load(report_progress)
        yield _ServerSuite(client)
