"""Another runtime, through its OpenAI-compatible API."""

import re
import secrets
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tokenglass.configs import EngineError, Settings
from tokenglass.engine.backend import Backend, Events, Listener, ignore
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Call, Event, Loaded, Notice, Prompt, Token
from tokenglass.engine.remote import dialects, wire
from tokenglass.engine.remote.chunks import Assembler
from tokenglass.engine.remote.errors import Refused, TooLong
from tokenglass.engine.remote.served import Served, discover
from tokenglass.engine.remote.shapes import Listing
from tokenglass.engine.remote.transport import Transport
from tokenglass.engine.request import Cancellation, Request

__all__ = ["Endpoint", "TooLong"]


class Endpoint(Backend):
    remote = True
    logprobs = 5  # alternatives to ask for with each token; 0 asks for none, which spares the server that work

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        super().__init__(settings, **values)
        self._open: tuple[dict[str, Any], Transport, Served] | None = None
        self._rejected: list[tuple[str, Any]] = []  # fields, with the value that was refused
        self._requests, self._fresh = 0, False

    @property
    def dialect(self) -> dialects.Dialect:
        """Of the server that was last asked."""
        with self._call(Settings(**self._open[0]) if self._open else None) as (_, served):
            return served.dialect

    @contextmanager
    def _call(self, settings: Settings | None, asked: Cancellation | None = None) -> Iterator[tuple[Transport, Served]]:
        settings = settings or self.settings
        with self.cancellable() as cancellation, (asked or Cancellation()).calling(cancellation.cancel):
            key, opened = settings.values("Model"), self._open
            if opened is None or opened[0] != key:
                self._release()
                with ExitStack() as stack:
                    stack.callback((transport := Transport(settings, cancellation)).close)
                    opened = self._open = key, transport, discover(transport, settings.model)
                    stack.pop_all()
                self._rejected = []
            opened[1].cancellation = cancellation
            yield opened[1:]

    def load(self, listener: Listener = ignore, settings: Settings | None = None) -> Loaded:
        with self._call(settings) as (_, served):
            listener(served.loaded)
            if served.notice:
                listener(Notice(served.notice))
            return served.loaded

    def _events(self, request: Request) -> Events:
        return self.exchange(request, Assembler())

    def exchange(self, request: Request, assembler: Assembler) -> Events:
        """`generate` into the caller's assembler, which keeps what the events leave out."""
        with suppress(Interrupted), self._call(request.settings, request.cancellation) as (transport, served):
            yield served.loaded
            notices = [served.notice, *dialects.unsent(request.settings, served.dialect)]
            yield from map(Notice, filter(None, notices + served.variables(request.settings)[1]))
            with ExitStack() as stack:
                reads = yield from self._send(stack, transport, served, request)
                yield from _read(reads, transport, assembler)
            yield from _conclude(assembler, served.loaded)
        yield assembler.end()

    def _send(
        self, stack: ExitStack, transport: Transport, served: Served, request: Request
    ) -> Generator[Event, None, Iterator[wire.Read]]:
        """Post the request, without the optional fields that the server rejects."""
        seed = secrets.randbelow(2**31) if request.settings.seed in (None, -1) else request.settings.seed or 0
        variables = served.variables(request.settings)[0]
        call = dialects.build(request, served.dialect, seed, self.logprobs * request.scored, request.stream, variables)
        wanted = call.optional | (served.dialect.fresh if self._fresh else {})
        kept, extra = {key: v for key, v in wanted.items() if (key, v) not in self._rejected}, request.extra or {}
        while True:
            body = {"model": served.loaded.name, **call.required, **kept, **extra}
            try:
                reads = stack.enter_context(transport.open(transport.base + call.path, body))
                break
            except Refused as error:
                if not (blamed := _blamed(error, kept, extra)):
                    raise
                kept = {key: value for key, value in kept.items() if key not in blamed}
        if dropped := [key for key in wanted if key not in kept]:
            self._rejected += [item for key in dropped if (item := (key, wanted[key])) not in self._rejected]
            yield Notice(f"The server rejected the request until these were left out: {', '.join(dropped)}.")
        self._requests, self._fresh = self._requests + 1, False
        prompt = Prompt(self._requests, kept.get("seed"), prefix=request.prefix)
        prompt.probabilities = "as the server reports them"
        yield prompt
        return reads

    def embed(self, texts: list[str], settings: Settings | None = None) -> tuple[list[list[float]], int | None]:
        """A vector per text, in order, and the tokens that the server says it read. Raises TooLong."""
        with self._call(settings) as (transport, served):
            body = {"model": served.loaded.name, "input": texts}
            answer = Listing.model_validate(transport.fetch(f"{transport.base}/embeddings", body))
        vectors = [row.embedding for row in sorted(answer.data, key=lambda row: row.index)]
        if len(vectors) != len(texts):
            raise EngineError(f"the server returned {len(vectors)} embeddings for {len(texts)} texts")
        if any(not vector or len(vector) != len(vectors[0]) for vector in vectors):
            raise EngineError("the server returned embeddings that are not equally long lists of finite numbers")
        return vectors, answer.usage.prompt_tokens or None

    def rendered(self, request: Request) -> str | None:
        """The prompt that the server makes of a request, where it shows that."""
        with self._call(request.settings) as (transport, served), suppress(Refused):
            call = dialects.build(request, served.dialect, 0, 0, False, served.variables(request.settings)[0])
            body = {"model": served.loaded.name, **call.required, **call.optional}
            if served.dialect is dialects.LLAMA:
                prompt = transport.fetch(f"{transport.root}/apply-template", body).get("prompt")
                return prompt if isinstance(prompt, str) else None
        return None

    def template(self, settings: Settings) -> str:
        """The server's chat template, where it shows that."""
        with self._call(settings) as (_, served):
            return served.template

    def count(self, text: str, settings: Settings | None = None) -> int | None:
        with self._call(settings) as (transport, served):
            body = {"model": served.loaded.name, "content": text, "prompt": text, "add_special_tokens": False}
            with suppress(Refused):
                if isinstance(tokens := transport.fetch(f"{transport.root}/tokenize", body).get("tokens"), list):
                    return len(tokens)
        return None

    def reset(self) -> None:
        """The next request bypasses the server's prompt cache, where the server offers that."""
        self._fresh = True

    def close(self) -> None:
        self.cancel()
        self._release()

    def _release(self) -> None:
        opened, self._open = self._open, None
        if opened:
            opened[1].close()


def _blamed(error: Refused, optional: dict[str, Any], extra: dict[str, Any]) -> list[str]:
    """The optional fields to leave out after this error: those it names, or all if it only says "unknown field"."""
    if isinstance(error, TooLong) or error.status not in (400, 422, 500, 501):
        return []
    said = set(re.findall(r"\w+", error.detail))
    if said & {"logprobs", "top_logprobs"}:
        said |= {"logprobs", "top_logprobs"}
    vague = re.search(r"unknown|unrecogni|unexpected|unsupported|extra|additional", error.detail, re.IGNORECASE)
    everything = vague and error.status < 500 and not said & extra.keys()
    return [key for key in optional if key in said] or (list(optional) if everything else [])


def _read(reads: Iterator[wire.Read], transport: Transport, assembler: Assembler) -> Iterator[Token | Call]:
    waiting: list[Token] = []
    ended = False
    try:
        for record, time in wire.records(reads, transport.secret):
            ended = record is None
            events = list(assembler.take(record or {}, time))
            waiting += (event for event in events if isinstance(event, Token))
            yield from transport.secret.release(waiting)
            yield from (event for event in events if isinstance(event, Call))
        if not ended:
            raise EngineError(wire.CUT)
    except (EngineError, Interrupted) as error:
        if assembler.finish is None or isinstance(error, Refused):  # otherwise the reply is whole, if not its usage
            yield from waiting
            raise
    yield from waiting


def _conclude(assembler: Assembler, loaded: Loaded) -> Iterator[Notice]:
    done, finish = assembler.done, assembler.finish
    if not assembler.answered:
        raise EngineError("the server's answer holds no reply; is this an OpenAI-compatible endpoint?")
    full = loaded.context and (done.prompt_tokens or 0) + (done.completion_tokens or 0) >= loaded.context
    done.finish_reason = "stop" if finish != "length" else "context" if full else "length"
    if done.finish_reason == "stop" and assembler.calls:
        done.finish_reason = "tool_calls"
    if finish not in ("length", done.finish_reason):
        calls = ", after its tool calls" if assembler.calls else ", and sent no call" if finish == "tool_calls" else ""
        said = f"finish_reason {finish!r}" if finish else "no reason"
        yield Notice(f"The server ended the reply with {said}{calls}.")
