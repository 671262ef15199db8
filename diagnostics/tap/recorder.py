"""Making a trace of a captured exchange. It runs in a process of its own, so it never holds up the proxy."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import httpx
import numpy as np

from tokenglass.configs import MIB, EngineError, InputError, Settings, one_line
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.turns import Compared, Turns
from tokenglass.diagnostics.traces.writing import TraceWriter
from tokenglass.engine import Interrupted
from tokenglass.engine.events import Done, Event, Exchange, Failed, Loaded, Notice, Prompt, Token
from tokenglass.engine.remote import bodies, reading, wire
from tokenglass.engine.remote.apis import EMBEDDINGS, Api, listed
from tokenglass.engine.remote.chunks import Assembler
from tokenglass.engine.remote.errors import refusal, words
from tokenglass.engine.remote.secret import MASK, SHORTEST, Secret, is_placeholder, masked, masked_error
from tokenglass.engine.remote.transport import base_url

_SECRET = re.compile(
    "authoriz|cookie|secret|password|(api|access|auth|subscription)[-_]?(key|token)|-(key|token)$", re.IGNORECASE
)
_PREFERENCE = re.compile(r"[a-z/_ .-]{,19}")  # the value of a cookie such as theme=dark-mode
_SHOWN = 2000  # characters of an answer of vectors
_turns = Turns()


def _secrets(copy: Capture) -> list[str]:
    """The keys and cookies that came with the request, the longest first."""
    values = [value for name, value in copy.headers if _SECRET.search(name) and name.lower() != "cookie"]
    jars = [value for name, value in copy.headers if name.lower() == "cookie"]
    crumbs = (value for jar in jars for value in re.findall("=([^;]+)", jar))
    cookies = [value.strip('"') for value in crumbs if not _PREFERENCE.fullmatch(value)]
    query = [
        value for name, value in copy.query if _SECRET.search(f"-{name}".replace("_", "-")) or name in ("sig", "code")
    ]
    found = (part.strip('"') for value in values for part in (value.split(" ")[-1], *re.findall("=([^;]+)", value)))
    usable = {
        each for each in (*found, *cookies, *query) if len(each) >= SHORTEST and each.isascii() and each.isprintable()
    }
    return sorted(usable, key=len, reverse=True)


def _masked(data: bytes, keys: list[str], mask: Callable[[str, str], str] = masked) -> bytes:
    text = data.decode("latin-1")  # every byte comes back as it was
    for key in keys:
        text = mask(text, key)
    return text.encode("latin-1")


def _decoded(reads: list[wire.Read], encoding: str, limit: int) -> list[wire.Read]:
    if encoding.lower() in ("", "identity"):
        return reads
    if encoding.lower() not in ("gzip", "deflate"):
        raise InputError(f"it is compressed with {encoding!r:.20}")
    times, found, size = [0.0], list[wire.Read](), 0

    def pieces() -> Iterator[bytes]:
        for data, times[0] in reads:
            yield from (data[at : at + 4096] for at in range(0, len(data), 4096))

    for data in httpx.Response(200, headers={"Content-Encoding": encoding}, content=pieces()).iter_bytes():
        found.append((data, times[0]))
        if (size := size + len(data)) > limit:
            raise InputError(f"it is over the limit of {limit // MIB} MiB")
    return found


def _body(copy: Capture, keys: list[str]) -> dict[str, Any]:
    encoding = next((value for name, value in copy.headers if name.lower() == "content-encoding"), "")
    data = b"".join(data for data, _ in _decoded([(bytes(copy.request), 0)], encoding, copy.room))
    try:
        body = json.loads(_masked(data, keys))
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise InputError("its body is not a JSON object")
    texts = "messages", "input", "contents", "parameters", "input_schema", "properties"  # what the model reads
    return dict(bodies.rewritten(body, lambda key, text: MASK if _SECRET.search(key) else text, but=texts))


def _reply(copy: Capture, lines: list[wire.Read], api: Api, streamed: bool, secret: Secret) -> Iterator[Event]:
    def reads() -> Iterator[wire.Read]:
        yield from ((line + b"\n", time) for line, time in lines)
        if copy.hung_up or copy.error:
            raise EngineError(copy.error) if copy.error else Interrupted

    assembler = Assembler()
    try:
        if copy.status >= 300:
            text = b" ".join(line for line, _ in lines)
            raise refusal(copy.status, words(wire.loaded(text) or text.decode(errors="replace")))
        yield from reading.events(reads(), api, streamed, secret, assembler)
        yield from reading.conclude(assembler, None)
    except Interrupted:
        yield Notice("The client hung up.")
    except EngineError as error:
        yield Failed(str(error), "other", copy.status or None)
        return
    if api is EMBEDDINGS and not copy.hung_up:
        vectors = [
            each.get("embedding") for each in listed(wire.loaded(b"".join(line for line, _ in lines)).get("data"))
        ]
        rows = (
            np.frombuffer(base64.b64decode(v), np.float32) if isinstance(v, str) else np.array(v, float)
            for v in vectors
        )
        assembler.done.non_finite = not all(np.isfinite(row).all() for row in rows)
    yield assembler.end()


def trace(copy: Capture, settings: Settings) -> ExchangeSummary | None:
    """None for a request that only loads or unloads a model. Raises InputError for one that cannot be recorded."""
    keys, exchange = _secrets(copy), Exchange(copy.path, {}, False, tapped=True)
    api, exchange.body = bodies.api_of(exchange), _body(copy, keys)
    if api.ollama and not exchange.body.get(api.turns):
        return None
    exchange.streamed = bool(api.ollama if exchange.body.get("stream") is None else exchange.body["stream"])
    mask = masked_error if copy.status >= 300 else masked
    lines = [
        (_masked(line, keys, mask), time)
        for line, time in wire.split_lines(_decoded(copy.reads, copy.encoding, copy.room), copy.room)
    ]
    if (copy.hung_up or copy.error) and lines and not wire.loaded(lines[-1][0].removeprefix(b"data:")):
        lines.pop()  # half a line
    key_in_request = _masked(bytes(copy.request), keys) != copy.request
    keys = [key for key in keys if not is_placeholder(key)]
    said = ""
    for _ in range(2):  # the second time masks a secret that came in pieces
        events = list(_reply(copy, lines, api, exchange.streamed, Secret("", next((k for k in keys if k in said), ""))))
        said = "".join(each.text for each in events if isinstance(each, Token))
        if not any(key in said for key in keys):
            break
    else:
        raise InputError("its reply spells several keys or cookies")
    if MASK not in said:  # otherwise the chunks could spell the key between them
        exchange.chunks = [(time, line.decode(errors="backslashreplace")) for line, time in lines if line]
        exchange.chunks = (
            [(t, text[:_SHOWN]) for t, text in exchange.chunks[:40]] if api is EMBEDDINGS else exchange.chunks
        )

    if MASK in said or key_in_request:
        events.insert(0, Notice(f"A key or cookie is also in the text, where this trace has {MASK} for it."))
    request, done = bodies.read(exchange, settings), events[-1]
    compared = Compared()
    if isinstance(done, Done) and api is not EMBEDDINGS:
        compared = _turns.compare(copy.path, request, done)
        done.unread = compared.unread
    ollama = api.ollama or any("fp_ollama" in text for _, text in exchange.chunks[:1])
    context = request.settings.context if ollama else None
    loaded = Loaded(
        request.settings.model or "",
        base_url(settings.url or ""),
        True,
        context=context,
        build="Ollama" if ollama else None,
    )
    prompt = Prompt(
        1, request.settings.seed, miss=compared.miss, probabilities="as the server reports them", exchange=exchange
    )
    miss = compared.miss and f"{compared.miss}{compared.excerpt}"
    recording = Recording(request=request)
    with closing(TraceWriter(recording)) as writer:
        for event in (loaded, prompt, *events):
            recording.add(event)
            recording.notices += filter(None, [writer.write(event)])
    if miss:  # it quotes the request before, so it is shown and not stored
        recording.notices.insert(0, f"The cache cannot be reused: {miss}.")
    figures, asked = recording.figures(), request.messages[-1].content[:400] if request.messages else ""
    found = ExchangeSummary(
        copy.began, copy.path, copy.status or None, loaded.name, str(recording.trace) if recording.trace else None
    )
    vars(found).update(
        {key: figures[key] for key in ("finish_reason", "ttft_ms", "tokens_per_second", "usage", "notices", "error")}
    )
    found.prompt, found.cache_miss = one_line(" ".join(asked.split()), 120), miss
    found.findings = [vars(each) for each in recording.findings]
    return found
