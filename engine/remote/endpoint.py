"""Another runtime, through its OpenAI-compatible API."""

import secrets
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.backend import Backend, Events, Listener, ignore
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Done, Event, Exchange, Loaded, Notice, Prompt
from tokenglass.engine.remote import bodies, dialects, reading
from tokenglass.engine.remote.apis import CHAT, COMPLETIONS, api_at, listed
from tokenglass.engine.remote.chunks import Assembler
from tokenglass.engine.remote.errors import Refused, TooLong
from tokenglass.engine.remote.refusals import Refusals
from tokenglass.engine.remote.served import Served, discover, local_file
from tokenglass.engine.remote.shapes import Listing
from tokenglass.engine.remote.transport import Transport
from tokenglass.engine.request import Cancellation, Request
from tokenglass.engine.text.literals import member

__all__ = ["Endpoint", "TooLong"]


class Endpoint(Backend):
    remote = True
    logprobs = 5  # alternatives to ask for with each token; 0 asks for none, which spares the server that work

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        super().__init__(settings, **values)
        self._open: tuple[dict[str, Any], Transport, Served] | None = None
        self.refusals = Refusals()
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
                self.refusals = Refusals()
            opened[1].cancellation = cancellation
            yield opened[1:]

    def load(self, listener: Listener = ignore, settings: Settings | None = None) -> Loaded:
        with self._call(settings) as (_, served):
            listener(served.loaded)
            if served.notice:
                listener(Notice(served.notice))
            return served.loaded

    def generate(self, request: Request) -> Events:
        return self.exchange(request, Assembler())

    def exchange(self, request: Request, assembler: Assembler) -> Events:
        """`generate` into the caller's assembler, which keeps what the events leave out."""
        with suppress(Interrupted), self._call(request.settings, request.cancellation) as (transport, served):
            yield served.loaded
            if request.images and served.loaded.sees is False and not request.verbatim:  # Ollama would drop them
                raise InputError(f"the server says that {served.loaded.name} takes no images: it has no projector")
            notices = [served.notice, *dialects.unsent(request.settings, served.dialect)]
            yield from map(
                Notice, filter(None, [] if request.verbatim else notices + served.variables(request.settings)[1])
            )
            if request.prefix and not request.settings.raw:
                assembler.continuing(request.prefix)
            sent = yield from self._send(transport, served, request, assembler)
            if served.dialect is dialects.OLLAMA:
                yield from _look_back(transport, served, sent, assembler.done)
            yield from reading.conclude(assembler, served.loaded.context)
        yield assembler.end()

    def _build(self, transport: Transport, served: Served, request: Request) -> tuple[str, dialects.Call]:
        settings = request.settings
        seed = secrets.randbelow(2**31) if settings.seed in (None, -1) else settings.seed or 0
        scores, variables = self.logprobs * request.scored, served.variables(settings)[0]
        call = dialects.build(request, served.dialect, seed, scores, request.stream, variables, served.loaded.context)
        call.required = {"model": served.loaded.name, **call.required}
        return transport.base.removeprefix(transport.root) * (not call.path.startswith("/api/")) + call.path, call

    def prepare(self, request: Request) -> Exchange:
        """What would be sent."""
        with self._call(request.settings) as (transport, served):
            path, call = self._build(transport, served, request)
            return Exchange(path, self.refusals.body(call.required, call.optional)[0], request.stream)

    def _send(
        self, transport: Transport, served: Served, request: Request, assembler: Assembler
    ) -> Generator[Event, None, Exchange]:
        """Post the request, again without the fields that the server refuses, even where it does so inside a stream."""
        given, extra = request.verbatim, request.extra or {}
        path, call = (
            (given.path, dialects.Call("", given.body, {})) if given else self._build(transport, served, request)
        )
        optional = call.optional | (served.dialect.fresh if self._fresh and not given else {})
        self._requests, self._fresh = self._requests + 1, False
        while True:
            body, dropped = (given.body, []) if given else self.refusals.body(call.required, optional)
            sent = Exchange(path, body | extra, given.streamed if given else request.stream)
            api = bodies.api_of(sent) if given else api_at(path) or (CHAT if "messages" in body else COMPLETIONS)
            seed = bodies.options(api, body).get("seed")
            prompt = Prompt(self._requests, seed if isinstance(seed, int) else None, prefix=request.prefix)
            prompt.probabilities, prompt.exchange = "as the server reports them", None if request.images else sent
            try:
                with transport.open(transport.root + path, sent.body) as reads:
                    if dropped:
                        yield Notice(
                            f"The server rejected the request until these were left out: {', '.join(dropped)}."
                        )
                    yield prompt
                    yield from reading.events(
                        reads, api, sent.streamed, transport.secret, assembler, request.settings.timeout
                    )
                return sent
            except Refused as error:
                if given or assembler.begun or not self.refusals.learn(error, body, optional, extra):
                    raise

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
            if served.dialect not in (dialects.LLAMA, dialects.OLLAMA):
                return None
            sent = request.verbatim or self.prepare(replace(request, stream=False, scored=False))
            if served.dialect is dialects.OLLAMA:
                return _ollama_prompt(transport, sent)
            body = sent.body if api_at(sent.path) is CHAT else self.prepare(replace(request, scored=False)).body
            prompt = transport.fetch(f"{transport.root}/apply-template", body | {"stream": False}).get("prompt")
            return prompt if isinstance(prompt, str) else None
        return None

    def file(self, settings: Settings) -> Path | None:
        """The model's file or folder, if the server is on this machine and names it."""
        with self._call(settings) as (transport, served):
            return local_file(transport.base, served.file)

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


def _ollama_prompt(transport: Transport, sent: Exchange, **more: Any) -> str | None:
    """A version that cannot render alone writes one token."""
    body = sent.body | {"_debug_render_only": True, "stream": False, "max_tokens": 1, **more}
    body["options"] = bodies.options(bodies.api_of(sent), sent.body) | {"num_predict": 1}
    prompt = member(transport.fetch(transport.root + sent.path, body), "_debug_info", "rendered_template")
    return prompt if isinstance(prompt, str) else None


def _look_back(transport: Transport, served: Served, sent: Exchange, done: Done) -> Iterator[Loaded]:
    """Ollama tells its context only while a model is loaded, and drops the oldest messages without a word."""
    with suppress(EngineError):
        running = listed(transport.fetch(f"{transport.root}/api/ps").get("models"))
        context = next((each.get("context_length") for each in running if each.get("name") == served.loaded.name), None)
        if isinstance(context, int) and context != served.loaded.context:
            served.loaded = replace(served.loaded, context=context)
            yield served.loaded
        turns = listed(sent.body.get("messages"))
        if not turns[1:] or len(str(turns)) <= (served.loaded.context or 0):
            return
        if api_at(sent.path) is CHAT:  # this API cannot turn the cutting off
            asked = [
                str(each["content"]).strip()[:200]
                for each in turns
                if each.get("role") == "user" and isinstance(each.get("content"), str)
            ]
            if asked and asked[-1] in (read := _ollama_prompt(transport, sent) or "") and asked[0] not in read:
                done.unread = "Ollama left out the oldest messages: the first is not in the prompt that it made"
        elif sent.path == "/api/chat":
            read, whole = (_ollama_prompt(transport, sent, truncate=cut) or "" for cut in (True, False))
            if 0 < len(read) < len(whole):
                done.unread = f"Ollama left out the oldest messages: it read {len(read):,} of {len(whole):,} characters"
