"""Asking a local model or a server alike, for the checks of tools and reasoning."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tokenglass.configs import Settings
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.reply.leaks import call_leak
from tokenglass.diagnostics.detectors.reply.structure import structural_findings
from tokenglass.diagnostics.doctor.chat.handles import abilities
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.engine import Backend, Engine, InputError, Interrupted, Message, Reply, Request, structured
from tokenglass.engine.backend import Arguments
from tokenglass.engine.events import ENDED
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.text.parser import split

if TYPE_CHECKING:
    from tokenglass.diagnostics.doctor.chat.abilities import Abilities
    from tokenglass.engine.remote.endpoint import Endpoint

T = TypeVar("T")
REASONING_ROOM = 768  # for a server that cannot be told to cut its reasoning short


@dataclass
class Heard:
    request: Request
    reply: Reply

    @property
    def ended(self) -> bool:
        return self.reply.finish_reason in ENDED

    @property
    def answer(self) -> str:
        return split(self.reply.parts).answer.strip()

    @cached_property
    def findings(self) -> dict[str, Finding]:
        reported = self.reply.done and self.reply.done.reported
        return {
            each.kind: each for each in structural_findings(self.reply.parts, self.request, self.ended, 0, reported)
        }

    def evidence(self) -> dict[str, Any]:
        calls, done = [call.as_openai()["function"] for call in self.reply.calls], self.reply.done
        finish = done and (done.reported or done.finish_reason)
        return {"text": self.reply.text[-400:], "tool_calls": calls, "finish_reason": finish}


@dataclass
class Asker:
    """`send` makes a request in the caller's own way, such as with patience for a busy server."""

    backend: Backend
    settings: Settings
    send: Callable[[Request], Reply] | None = None
    should_see: bool = True  # it has a projector, says that it takes images, or the user expects it to
    _heard: dict[object, Heard] = field(default_factory=dict)
    _results: dict[object, Any] = field(default_factory=dict)

    @property
    def remote(self) -> bool:
        return self.backend.remote

    @cached_property
    def source(self) -> str:
        """A server's template, if it shows that."""
        return cast("Endpoint", self.backend).template(self.settings) if self.remote else ""

    @cached_property
    def abilities(self) -> "Abilities | None":
        """None for a server that keeps its template to itself."""
        if self.remote:
            return self._job(abilities.of_source, self.source) if self.source else None
        try:
            return self.backend.call(abilities.of_model, self.settings)
        except InputError as error:
            raise Inconclusive(f"There is no template to ask with: {error}.") from None

    def _job(self, job: Callable[[Any, *Arguments], T], *arguments: *Arguments) -> T:
        with Engine() as engine:
            return engine.call(job, *arguments)

    def shared(self, make: Callable[["Asker"], T]) -> T:
        """Evidence that several checks read, gathered once."""
        if make not in self._results:
            self._results[make] = make(self)
        return cast(T, self._results[make])

    def once(self, check: Callable[["Asker"], Result]) -> Result:
        return self.shared(check)

    def repeat(self, request: Request) -> Heard:
        if self.send:
            return Heard(request, self.send(request))
        reply = Reply()
        for event in self.backend.generate(request):
            reply.add(event)
        if reply.finish_reason == "cancelled":
            raise Interrupted
        return Heard(request, reply)

    def ask(self, text: str | Message, stream: bool = True, again: bool = False, **values: Any) -> Heard:
        """Checks share a reply to the same request, unless they ask `again`."""
        settings = self.settings.changed({"max_tokens": 80, "reasoning_budget": 16, **values})
        asked = Message("user", text) if isinstance(text, str) else text
        if again or (key := (text, stream, settings)) not in self._heard:
            heard = self.repeat(Request([asked], settings, stream=stream, scored=False))
            if not heard.ended and split(heard.reply.parts).open:
                longer = settings.changed(max_tokens=settings.max_tokens + REASONING_ROOM)
                heard = self.repeat(Request(heard.request.messages, longer, stream=stream, scored=False))
            if again:
                return heard
            self._heard[key] = heard
        return self._heard[key]

    def prompt(self, messages: list[Message], **values: Any) -> str | None:
        request = Request(messages, self.settings.changed(values))
        if self.remote:
            return cast("Endpoint", self.backend).rendered(request)
        return "".join(span.text for span in self.backend.preview(request).spans)

    def reaches(self, word: str, chat: Callable[[str], tuple[list[Message], dict[str, Any]]]) -> bool:
        """Whether a part of a request gets into the prompt. Where that is hidden, its length must count."""
        messages, values = chat(word)
        if (prompt := self.prompt(messages, **values)) is not None:
            return word in prompt
        requests = (chat(" ".join([word] * times)) for times in (1, 41))
        short, long = (self.repeat(Request(m, self.settings.changed(v, max_tokens=1))).reply for m, v in requests)
        if not short.prompt_tokens or not long.prompt_tokens:
            raise Inconclusive("The server shows neither its prompt nor a count of its tokens.")
        return long.prompt_tokens - short.prompt_tokens >= 20

    def unparsed(self, heard: Heard) -> str | None:
        """What the model writes after the server's own prompt when no parser comes between, if that holds a call."""
        settings, endpoint = heard.request.settings, cast("Endpoint", self.backend)
        with suppress(Refused):
            if prompt := endpoint.rendered(heard.request):
                raw = settings.changed(structured.NONE, raw=True, system=None, reasoning_budget=-1)
                text = self.repeat(Request([Message("user", prompt)], raw, scored=False)).reply.text
                return text if call_leak(text, structured.functions(settings)) else None
        return None

    def in_format(self, heard: Heard) -> bool | None:
        """Whether a server's text holds a call that a parser for its template should have taken. None if not known."""
        if not self.source:
            return None
        return bool(self._job(abilities.holds_call, self.source, heard.request.settings, heard.reply.text))

    def unenforced(self, summary: str, heard: Heard) -> Result:
        """Here that would be Tokenglass's own fault, which is no verdict on the model."""
        if not self.remote:
            return Result("skip", summary, heard.evidence() | {"error": summary})
        return Result("fail", summary, heard.evidence(), "Check that the field reaches the server's sampler.")
