"""Asking an endpoint on behalf of the checks."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, TypeVar, cast

from tokenglass.diagnostics.doctor.chat.asker import REASONING_ROOM
from tokenglass.diagnostics.doctor.endpoint.answers import Answer
from tokenglass.diagnostics.doctor.endpoint.prompts import user
from tokenglass.diagnostics.doctor.result import Inconclusive
from tokenglass.engine import Engine, EngineError, Listener, Message, Reply, Request, Settings
from tokenglass.engine.events import Progress
from tokenglass.engine.remote import servers
from tokenglass.engine.remote.assembler import Assembler
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.request import Cancellation

T = TypeVar("T")
WAITS = (1.0, 2.0, 4.0)  # seconds before each new try at a server that is busy
UNSURE = "This may be the model or the server. --reference MODEL.gguf tells which."
_EMBEDS_ONLY = re.compile("logits|embedding|not support", re.IGNORECASE)


class Probe:
    """Requests are greedy and unpenalised whatever the user's settings, unless a check says otherwise."""

    def __init__(
        self, endpoint: Endpoint, settings: Settings, quick: bool, listener: Listener, stop: Cancellation
    ) -> None:
        self.endpoint, self.quick, self.listener = endpoint, quick, listener
        self.settings = Settings(**settings.values("Model"), temperature=0, seed=1, max_tokens=24, thinking="off")
        self._stop, self.loaded = stop, endpoint.load(settings=self.settings)
        self.reference: Engine | None = None
        self.stack = ExitStack()  # closed when the examination ends
        self._kept: dict[object, Any] = {}
        self.answered, self._room, self.should_see = False, 0, bool(self.loaded.sees)

    def tell(self, detail: str) -> None:
        self.listener(Progress(detail))

    def shared(self, make: Callable[["Probe"], T]) -> T:
        """Evidence that several checks read, gathered once."""
        if make not in self._kept:
            self._kept[make] = make(self)
        return cast(T, self._kept[make])

    def ask(
        self, prompt: str | list[Message], *, stream: bool = True, extra: dict[str, Any] | None = None, **values: Any
    ) -> Answer:
        """A reply, with room for the reasoning of a model that cannot be told to leave it out."""
        settings = self.settings.changed(values)
        answer = self.once(prompt, settings.changed(max_tokens=settings.max_tokens + self._room), stream, extra)
        if not self._room and not answer.stopped and answer.parts.open:
            self._room = REASONING_ROOM
            return self.ask(prompt, stream=stream, extra=extra, **values)
        return answer

    def once(
        self, prompt: str | list[Message], settings: Settings, stream: bool = True, extra: dict[str, Any] | None = None
    ) -> Answer:
        request = Request(user(prompt) if isinstance(prompt, str) else prompt, settings, stream=stream, extra=extra)
        try:
            answer = self._patiently(lambda: self._gather(request))
        except Refused as error:
            unoffered = error.status in (404, 405, 501) or _EMBEDS_ONLY.search(error.detail)
            if unoffered and not self.answered and self.shared(embeds):
                raise Inconclusive("This server offers embeddings but not chat.") from None
            raise
        if not self.answered and any(key == "temperature" for key, _ in self.endpoint.refusals.fields):
            self.answered = True
            raise Inconclusive("The server takes no temperature, so its replies cannot be made greedy.")
        self.answered = True
        return answer

    def embed(self, texts: list[str]) -> list[list[float]]:
        return self._patiently(lambda: self.endpoint.embed(texts, self.settings))[0]

    def _gather(self, request: Request) -> Answer:
        reply, assembler = Reply(), Assembler()
        with closing(self.endpoint.generate_into(request, assembler)) as events:
            try:
                for event in events:
                    reply.add(event)
                    if len(reply.tokens) > 16 * request.settings.max_tokens + 64:  # the server ignores the limit
                        break
            except Refused as error:
                if not servers.reports_invalid_text(error):
                    raise
                reply.error = str(error)
        self._stop.check()
        return Answer(request.messages, reply, bytes(assembler.logprob_bytes))

    def _patiently(self, call: Callable[[], T]) -> T:
        waits = iter(WAITS)
        while True:
            self._stop.check()
            try:
                return call()
            except Refused as error:
                if error.status not in (429, 503):
                    raise
                if (wait := next(waits, None)) is None:
                    if not self.answered:
                        raise
                    raise Inconclusive(f"The server stayed busy: {error}.") from None
            for _ in range(round(wait * 20)):
                self._stop.check()
                time.sleep(0.05)


def embeds(probe: Probe) -> bool:
    try:
        return bool(probe.embed(["Hello"]))
    except EngineError:
        return False
