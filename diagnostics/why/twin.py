"""The server's model file, run here on the CPU, as a reference for the server."""

from dataclasses import replace
from typing import Any

from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import named
from tokenglass.diagnostics.doctor.endpoint.handles import teacher_forcing
from tokenglass.diagnostics.doctor.endpoint.reference import IMPLAUSIBLE_GAP
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.causes import FILE_CHECKS
from tokenglass.diagnostics.why.resending import Resending
from tokenglass.engine import Engine, Interrupted, Message, Request, Settings, structured
from tokenglass.engine.text.parser import Text
from tokenglass.engine.worker.handles import jobs


class Twin:
    def __init__(self, engine: Engine, model: str, server: Resending) -> None:
        self._engine, self._server, self._listener = engine, server, server.listener
        self._plain = Settings(model=model, device="none", flash_attn="off", draft="off", watch="off", trace=False)
        self.name = engine.call(jobs.header, self._plain, listener=self._listener).path.name

    def load(self) -> None:
        self._engine.call(jobs.load_model, self._plain, listener=self._listener)

    def checksum(self) -> object:
        return self._engine.call(jobs.checksum, self._plain, listener=self._listener)

    def _settings(self, reply: Recording) -> Settings:
        """As the request has them, in a context that holds it."""
        asked = reply.request.settings
        given = {
            name: getattr(asked, name)
            for name in named("Sampling", "Prompt")
            if not asked.comes_from(name, Origin.DEFAULT)
        }
        needed = (reply.prompt_tokens or sum(len(m.content) for m in reply.request.messages) // 2) + len(reply.tokens)
        return self._plain.changed(given, context=2048 * (2 + needed // 1500))

    def failed_check(self) -> Result | None:
        results = examine(self._engine, self._plain, FILE_CHECKS, True, self._listener)
        return next((each for each in results if each.status == "fail" and "error" not in each.evidence), None)

    def answer(self, reply: Recording, rendered: str | None = None) -> Recording:
        """Its own reply to the same request, or to the server's `rendered` prompt."""
        request = self._asking(reply, rendered)
        if (own := record(self._engine, Recording(request=request), self._listener)).finish_reason == "cancelled":
            raise Interrupted
        return own

    def _asking(self, reply: Recording, rendered: str | None) -> Request:
        settings = self._settings(reply)
        if rendered is None:
            return Request(reply.request.messages, settings.changed(special=settings.raw))
        return Request([Message("user", rendered)], settings.changed(structured.NONE, raw=True, special=True))

    def prompt(self, reply: Recording) -> str | None:
        """The server's own prompt, where it shows that and it is whole without images."""
        request = reply.request
        if request.images or request.settings.raw:
            return None
        return self._server.endpoint.rendered(
            replace(request, settings=self._server.settings.changed(request.settings.values("Prompt")))
        )

    def implausible(self, reply: Recording) -> dict[str, Any] | None:
        """The first token of a greedy reply that this file would not write. Empty if there is none; None if unknown."""
        settings = reply.request.settings
        if (
            not reply.parts
            or not all(isinstance(part, Text) for part in reply.parts)
            or structured.constrains(settings)
        ):
            return None
        rendered, text = self.prompt(reply), reply.text.rstrip("\ufffd")[:2000]
        arguments = self._asking(reply, rendered), text, False, IMPLAUSIBLE_GAP  # a stop string may have ended it
        scored = (
            None
            if reply.request.images
            else self._engine.call(teacher_forcing.score_reply, *arguments, listener=self._listener)
        )
        if not scored or (scored["prompt_tokens"] != reply.prompt_tokens if reply.prompt_tokens else not rendered):
            return None  # it was given another prompt
        return scored["implausible"] or {}
