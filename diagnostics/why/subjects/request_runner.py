"""A server's recorded request, sent again with changes."""

from collections.abc import Mapping
from typing import Any

from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.subjects.local_trial import seed_of
from tokenglass.diagnostics.why.subjects.subject import Runner
from tokenglass.diagnostics.why.symptom import SERVER_IS_DOWN, Symptom
from tokenglass.diagnostics.why.trials import Change, is_greedy, reworded
from tokenglass.engine import EngineError, InternalError, Interrupted, Request, Settings
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote import bodies, samplers
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import NOT_AUTHORISED, Refused, Unreachable, is_client_error
from tokenglass.engine.remote.launch import LaunchedServer
from tokenglass.engine.remote.setup import ServerSetup


class RequestRunner(Runner):
    """Sends variations of one request, in the API that it is written in.

    `settings` has the address and the key. They are the user's own, since a trace may come from anyone.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        sent: Exchange,
        symptom: Symptom,
        launched: LaunchedServer | None,
    ) -> None:
        self.api = api_of(sent)
        self.setup: ServerSetup = endpoint.setup(settings, sent)
        self.requested = samplers.requested(endpoint.server, self.api, sent.body)
        self.sampling = self.setup.sampling | self.requested
        self._endpoint = endpoint
        self._settings = settings
        self._path = sent.path
        self._launched = launched
        self.recorded_body = sent.body
        self.body = self._repeatable(sent.body, symptom)  # what each trial starts from

    def _repeatable(self, body: Record, symptom: Symptom) -> Record:
        """The request with a seed, and with room for the fault but not for a loop to the end of the context."""
        if self.api.embeds or (symptom.is_error and is_client_error(symptom.status)):
            return body  # what was refused may be the very thing that would be added
        has_limit = self.api.limit_field(body) in self.api.sampling(body)
        if not (symptom.is_error and has_limit):
            body = self.limited(body, symptom.room)
        return self._seeded(body, draw=0)

    def limited(self, body: Record, tokens: int) -> Record:
        return samplers.with_field(self.api, body, self.api.limit_field(body), tokens)

    def _seeded(self, body: Record, draw: int) -> Record:
        if not self.api.takes_seed:
            return body
        given = self.api.sampling(body).get("seed")
        return samplers.with_field(self.api, body, "seed", seed_of(given if isinstance(given, int) else None, draw))

    def counted(self, body: Record) -> Record:
        """The request, asking for the server's counts of tokens."""
        return self.api.asking_for_usage(body) if self.api.is_streamed(body) else body

    def uncached(self, body: Record) -> Record:
        """A cached prompt is not prefilled, which would hide a fault of the prefill."""
        server = self._endpoint.server
        return body | server.cache_bypass if server.is_known else body

    def unstreamed(self, body: Record) -> Record:
        return {key: value for key, value in body.items() if key != "stream_options"} | {"stream": False}

    def with_samplers(self, body: Record, values: Mapping[str, Any]) -> Record:
        return samplers.changed(self._endpoint.server, self.api, body, values)

    def takes(self, settings: Mapping[str, Any]) -> bool:
        """Whether a request in this API can give these settings."""
        return all(self._takes(name) for name in settings)

    def _takes(self, name: str) -> bool:
        if name == "lora":
            return self.setup.without_adapters is not None
        return self._endpoint.server.sampler_field(self.api, name) is not None

    def body_of(self, change: Change, draw: int) -> Record:
        body = self.with_samplers(self._seeded(self.body, draw), change.settings)
        if "lora" in change.settings:
            body = body | (self.setup.without_adapters or {})
        if change.rewrite:
            for place, text in self.conversation(body):
                body = bodies.replaced(body, place, change.rewrite(text))
        texts = self.conversation(body)
        if texts and is_greedy({**self.sampling, **change.settings}):
            place, text = texts[-1]
            body = bodies.replaced(body, place, reworded(text, draw))
        return body

    def conversation(self, body: Record) -> list[tuple[bodies.Place, str]]:
        """The texts of the system prompt and of each turn, in that order."""
        keys = [key for key in (self.api.system_key, self.api.turns_key) if key and key in body]
        return list(bodies.texts_in({key: body[key] for key in keys}))

    def run(self, change: Change, draw: int) -> Recording:
        return self.send(self.body_of(change, draw))

    def exchange(self, body: Record) -> Exchange:
        return Exchange(self._path, body, self.api.is_streamed(body))

    def request(self, body: Record) -> Request:
        """What a body asks for, addressed to this server and its model."""
        request = bodies.read(self.exchange(body), self._settings)
        request.settings = request.settings.changed(self._settings.values("Model"))
        return request

    def send(self, body: Record) -> Recording:
        """The server's reply, or its failure. A refused key is raised, since no trial can get past that."""
        if self._launched and not self._launched.answers():  # the last request may have crashed it
            self._launched.start(self._launched.running)
        reply = Recording(request=self.request(body))
        reply.loaded = self._endpoint.load(settings=self._settings)  # which makes it a server's, even if none answers
        try:
            record(self._endpoint, reply)
        except Unreachable:
            reply.failure = SERVER_IS_DOWN
        except EngineError as error:
            if isinstance(error, InternalError) or (isinstance(error, Refused) and error.status in NOT_AUTHORISED):
                raise
        if reply.finish_reason == "cancelled":
            raise Interrupted
        return reply
