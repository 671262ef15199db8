"""Asking a local model or a server alike, on behalf of the checks."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tokenglass.configs.schema import SPECS, named
from tokenglass.diagnostics.doctor.answer import Answer
from tokenglass.diagnostics.doctor.handles import abilities
from tokenglass.diagnostics.doctor.result import Inconclusive
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import (
    Backend,
    Engine,
    EngineError,
    InputError,
    Interrupted,
    Listener,
    Message,
    Reply,
    Request,
    Settings,
    structured,
)
from tokenglass.engine.backend import ignore
from tokenglass.engine.events import Exchange, Loaded, Progress, Prompt
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.request import Cancellation

if TYPE_CHECKING:
    from tokenglass.diagnostics.doctor.abilities import Abilities
    from tokenglass.engine.remote.endpoint import Endpoint

T = TypeVar("T")

WAITS = (1.0, 2.0, 4.0)  # seconds before each new try at a server that is busy
_BUSY = (429, 503)  # HTTP statuses
_SECONDS_BETWEEN_LOOKS = 0.05  # for a cancel, during such a wait

_REPLY_TOKENS = 24
_REASONING_ROOM = 768  # tokens, for a model whose reasoning cannot be turned off or cut short
# A server that ignores the token limit is hung up on after this many chunks for each token allowed, and a few more.
_MOST_CHUNKS_PER_TOKEN = 16
_SPARE_CHUNKS = 64
_MOST_COMMANDS_BETWEEN = 8

# How a server that only embeds refuses a chat.
_NOT_OFFERED = (404, 405, 501)  # HTTP statuses
_EMBEDS_ONLY = re.compile("logits|embedding|not support", re.IGNORECASE)


class Client:
    """Its requests are greedy, seeded and unpenalised whatever the user's settings, unless a check says otherwise."""

    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        *,
        quick: bool = False,
        listener: Listener = ignore,
        cancellation: Cancellation | None = None,
        expects_vision: bool = False,
    ) -> None:
        self.backend = backend
        self.settings = _plain_settings(backend, settings)
        self.quick = quick
        self.listener = listener
        self.answered = False  # some request has had a reply
        self.sent: list[str] = []  # the command for each request that a server was sent, in order
        self.last_failed = ""  # the command for the latest request that ended in an error
        self.reference: Engine | None = None  # a local copy of a server's model
        self.resources = ExitStack()  # what checks have opened; whoever runs them closes it
        self._cancellation = cancellation or Cancellation()
        self._expects_vision = expects_vision
        self._always_reasons = False
        self._shared: dict[object, Any] = {}

    # What is being asked

    @property
    def remote(self) -> bool:
        return self.backend.remote

    @property
    def endpoint(self) -> "Endpoint":
        """The backend, for a check that only a server gets."""
        assert self.remote
        return cast("Endpoint", self.backend)

    @cached_property
    def loaded(self) -> Loaded:
        return self.backend.load(settings=self.settings)

    @property
    def should_see(self) -> bool:
        """Whether the model has a projector, its server says that it takes images, or the user expects it to."""
        return not self.remote or self._expects_vision or bool(self.loaded.sees)

    @property
    def base_path(self) -> str:
        return self.endpoint.base_path(self.settings)

    @cached_property
    def server_template(self) -> str:
        """A server's chat template. It is empty if the server does not show it."""
        return self.endpoint.template(self.settings)

    @cached_property
    def abilities(self) -> "Abilities | None":
        """What the chat template can do. None if a server hides it. Raises Inconclusive if a local model has none."""
        if not self.remote:
            try:
                return self.backend.call(abilities.of_model, self.settings)
            except InputError as error:
                raise Inconclusive(f"There is no template to ask with: {error}.") from None
        if not self.server_template:
            return None
        with Engine() as engine:
            return engine.call(abilities.of_source, self.server_template)

    # For the checks

    def tell(self, detail: str) -> None:
        """Report how far the running check is."""
        self.listener(Progress(detail))

    def shared(self, gather: Callable[["Client"], T]) -> T:
        """Evidence that several checks read, gathered once."""
        if gather not in self._shared:
            self._shared[gather] = gather(self)
        return cast(T, self._shared[gather])

    # Requests

    def ask(
        self, prompt: str | list[Message], *, stream: bool = True, extra: dict[str, Any] | None = None, **values: Any
    ) -> Answer:
        """The reply with these changes to the settings, and with more room if reasoning takes all that there is."""
        settings = self.settings.changed(values)
        if not self._always_reasons:
            answer = self.ask_exactly(prompt, settings, stream=stream, extra=extra)
            if answer.ended or not answer.parts.open:
                return answer
            self._always_reasons = settings.thinking == "off"
        with_room = settings.changed(max_tokens=settings.max_tokens + _REASONING_ROOM)
        return self.ask_exactly(prompt, with_room, stream=stream, extra=extra)

    def ask_exactly(
        self,
        prompt: str | list[Message],
        settings: Settings,
        *,
        stream: bool = True,
        extra: dict[str, Any] | None = None,
    ) -> Answer:
        """The reply to one request with just these settings."""
        messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
        request = Request(messages, settings, stream=stream, extra=extra)
        answer = self._ask_server(request) if self.remote else self._ask_engine(request)
        self.answered = True
        return answer

    def send(self, exchange: Exchange) -> Recording:
        """A server's reply to a request in any API, as it is written. One that breaks off is still returned."""
        from tokenglass.engine.remote import bodies

        def send_once() -> Recording:
            request = bodies.read(exchange, self.settings)
            request.settings = request.settings.changed(self.settings.values("Model"), trace=False)
            reply = Recording(request=request)
            try:
                record(self.endpoint, reply)
            except EngineError:
                if not (reply.tokens and reply.findings):
                    raise
            return reply

        reply = self._patiently(send_once)
        if reply.finish_reason == "cancelled":
            raise Interrupted
        self.sent.append(self.endpoint.curl(exchange))
        return reply

    def rendered(self, messages: list[Message], **values: Any) -> str | None:
        """The prompt that is made of a chat. None for a server that does not show it."""
        request = Request(messages, self.settings.changed(values))
        if not self.remote:
            return "".join(span.text for span in self.backend.preview(request).spans)
        prompt = self.endpoint.rendered(request)
        if prompt is not None:
            self.sent.append(self.endpoint.last_curl())
        return prompt

    def embed(self, texts: list[str]) -> list[list[float]]:
        """A server's vector for each text."""
        vectors, _ = self._patiently(lambda: self.endpoint.embed(texts, self.settings))
        self.sent.append(self.endpoint.last_curl())
        return vectors

    def commands_between(self, first: Answer, last: Answer) -> str:
        """The commands for two requests and those between them. If those are too many, a comment counts them."""
        between = self.sent[first.number + 1 : last.number]
        if len(between) > _MOST_COMMANDS_BETWEEN:
            between = [f"# {len(between)} other requests came between these two. Run the doctor again to send them."]
        return "\n".join([first.curl, *between, last.curl])

    def _ask_engine(self, request: Request) -> Answer:
        reply = Reply()
        for event in self.backend.generate(request):
            reply.add(event)
        if reply.finish_reason == "cancelled":
            raise Interrupted
        return Answer(request, reply)

    def _ask_server(self, request: Request) -> Answer:
        try:
            return self._patiently(lambda: self._read_response(request))
        except Refused as error:
            offers_no_chat = error.status in _NOT_OFFERED or _EMBEDS_ONLY.search(error.detail)
            if offers_no_chat and not self.answered and self.shared(_embeds):
                raise Inconclusive("This server offers embeddings but not chat.") from None
            raise

    def _read_response(self, request: Request) -> Answer:
        """Send a request once. A server's error for text that is not UTF-8 counts as a reply, which is broken."""
        from tokenglass.engine.remote import servers  # pydantic is slow to import, and a local model needs none
        from tokenglass.engine.remote.assembler import Assembler

        reply = Reply()
        assembler = Assembler()
        curl = ""
        most_chunks = _MOST_CHUNKS_PER_TOKEN * request.settings.max_tokens + _SPARE_CHUNKS
        with closing(self.endpoint.generate_into(request, assembler)) as events:
            try:
                for event in events:
                    reply.add(event)
                    if isinstance(event, Prompt):  # after the reply, the endpoint may ask the server other things
                        curl = self.endpoint.last_curl()
                    if len(reply.tokens) > most_chunks:
                        break
            except Refused as error:
                if not servers.reports_invalid_text(error):
                    raise
                reply.error = str(error)
                curl = self.endpoint.last_curl()
        self._cancellation.check()
        if reply.finish_reason == "cancelled":
            raise Interrupted
        self.sent.append(curl)
        return Answer(request, reply, bytes(assembler.logprob_bytes), curl, number=len(self.sent) - 1)

    def _patiently(self, send: Callable[[], T]) -> T:
        """Send, and again after a wait for as long as the server is busy and there are waits left."""
        waits = list(WAITS)
        while True:
            self._cancellation.check()
            try:
                return send()
            except EngineError as error:
                self.last_failed = self.endpoint.last_curl()
                if not isinstance(error, Refused) or error.status not in _BUSY:
                    raise
                if not waits and self.answered:
                    raise Inconclusive(f"The server stayed busy: {error}.") from None
                if not waits:
                    raise
            self._wait(waits.pop(0))

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._cancellation.check()
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _plain_settings(backend: Backend, settings: Settings) -> Settings:
    """The settings for the same model and template, without the user's sampling, system prompt, tools or schema."""
    if backend.remote:
        plain = Settings(**settings.values("Model"))
    else:
        defaults = {name: SPECS[name].default for name in named("Sampling", "system", "raw", "special")}
        plain = settings.changed(structured.NONE).changed(defaults)
    return plain.changed(temperature=0, seed=1, max_tokens=_REPLY_TOKENS, thinking="off")


def _embeds(client: Client) -> bool:
    """Whether a server embeds. This request is no check's evidence, so the client keeps no note of it."""
    try:
        client.endpoint.embed(["Hello"], client.settings)
    except EngineError:
        return False
    return True
