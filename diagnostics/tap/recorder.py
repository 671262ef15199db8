"""Making a trace of a captured exchange. It runs in a process of its own, so it never holds up the proxy.

That process keeps a history of its requests, so what is found in one exchange can depend on those recorded before it.
"""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import httpx

from tokenglass.configs import MIB, InputError, Settings, one_line
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.credentials import credentials_of, masked_bytes, without_secret_fields
from tokenglass.diagnostics.tap.history import HistoryEvidence, RequestHistory
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.traces.writer import TraceWriter
from tokenglass.engine import Request
from tokenglass.engine.events import Done, Event, Exchange, Loaded, Notice, Prompt, Token
from tokenglass.engine.remote import bodies, wire
from tokenglass.engine.remote.addresses import base_url
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.apis.api import Api
from tokenglass.engine.remote.reader import FIRST_ERROR_STATUS, SERVER_PROBABILITIES, RawResponse, ReplyReader
from tokenglass.engine.remote.secret import MASK, Secret, is_placeholder, masked, masked_error
from tokenglass.engine.remote.servers.server import Server

# A response of vectors is long, so its trace keeps only the start of it.
_VECTOR_LINES_KEPT = 40
_VECTOR_CHARACTERS_KEPT = 2000  # of each of those lines
_INFLATE_STEP = 4096  # compressed bytes at a time, so that the limit is met before memory runs out

_history = RequestHistory()  # of every request that this process records


@dataclass
class _ReadReply:
    """What the reader made of a response."""

    events: list[Event]
    server: Server | None  # if the response gives it away

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Token))


def record_capture(capture: Capture, settings: Settings) -> ExchangeSummary | None:
    """Write the trace of an exchange, and sum it up. Raises InputError for one that cannot be recorded.

    Returns None for a request that only loads or unloads a model.
    """
    keys = credentials_of(capture)
    exchange = Exchange(capture.path, _request_body(capture, keys), streamed=False, tapped=True)
    api = api_of(exchange)
    if not api.asks_for_reply(exchange.body):
        return None
    exchange.streamed = api.is_streamed(exchange.body)

    lines = _response_lines(capture, keys)
    response = RawResponse(
        [(line + b"\n", time) for line, time in lines], capture.status, capture.error, capture.hung_up
    )
    reply = _read_without_keys(response, api, exchange, keys)
    key_in_reply = MASK in reply.text
    if not key_in_reply:  # otherwise the chunks could spell the key between them
        exchange.chunks = _stored_chunks(lines, api)
    if key_in_reply or masked_bytes(bytes(capture.request), keys) != capture.request:
        reply.events.insert(0, Notice(f"A key or cookie is also in the text, where this trace has {MASK} for it."))

    request = bodies.read(exchange, settings)
    evidence = HistoryEvidence()
    last_event = reply.events[-1]
    if isinstance(last_event, Done) and not api.embeds:
        evidence = _history.add(capture.path, request, last_event)
        last_event.unread = evidence.truncation

    loaded = _loaded(request, reply.server, settings)
    prompt = Prompt(1, request.settings.seed, miss=evidence.miss, probabilities=SERVER_PROBABILITIES, exchange=exchange)
    recording = _write_trace(request, [loaded, prompt, *reply.events])
    return _summary(capture, recording, evidence)


def _request_body(capture: Capture, keys: list[str]) -> dict[str, Any]:
    """The request's JSON, without its secrets."""
    encoding = next((value for name, value in capture.headers if name.lower() == "content-encoding"), "")
    pieces = _decompressed([(bytes(capture.request), 0)], encoding, capture.limit)
    data = b"".join(piece for piece, _ in pieces)
    try:
        body = json.loads(masked_bytes(data, keys))
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise InputError("its body is not a JSON object")
    return without_secret_fields(body)


def _response_lines(capture: Capture, keys: list[str]) -> list[wire.Read]:
    """The whole lines of the response, without any key that stands in one of them."""
    mask = masked_error if capture.status >= FIRST_ERROR_STATUS else masked
    reads = _decompressed(capture.reads, capture.encoding, capture.limit)
    lines = [(masked_bytes(line, keys, mask), time) for line, time in wire.split_lines(reads, capture.limit)]
    if lines and (capture.hung_up or capture.error):
        last_line, _ = lines[-1]
        if not wire.json_or_none(last_line.removeprefix(b"data:")):  # it was cut in the middle
            lines.pop()
    return lines


def _decompressed(reads: list[wire.Read], encoding: str, limit: int) -> list[wire.Read]:
    """The reads without their Content-Encoding. Each piece keeps the time of the read that completed it."""
    if encoding.lower() in ("", "identity"):
        return reads
    if encoding.lower() not in ("gzip", "deflate"):
        raise InputError(f"it is compressed with {encoding!r:.20}")
    current_time = 0.0

    def compressed_pieces() -> Iterator[bytes]:
        nonlocal current_time
        for data, time in reads:
            current_time = time
            for start in range(0, len(data), _INFLATE_STEP):
                yield data[start : start + _INFLATE_STEP]

    decompressed: list[wire.Read] = []
    size = 0
    response = httpx.Response(200, headers={"Content-Encoding": encoding}, content=compressed_pieces())
    for data in response.iter_bytes():
        size += len(data)
        if size > limit:
            raise InputError(f"it is over the limit of {limit // MIB} MiB")
        decompressed.append((data, current_time))
    return decompressed


def _read_without_keys(response: RawResponse, api: Api, exchange: Exchange, keys: list[str]) -> _ReadReply:
    """Read a response; and if its chunks spell a key between them, read it again with that key masked."""

    def read(key: str) -> _ReadReply:
        reader = ReplyReader(api, Secret(key=key), streamed=exchange.streamed)
        events = list(reader.events(response))
        return _ReadReply(events, reader.server)

    def keys_in(reply: _ReadReply) -> list[str]:
        text = reply.text
        return [key for key in keys if key in text and not is_placeholder(key)]

    reply = read("")
    spelt_keys = keys_in(reply)
    if spelt_keys:
        reply = read(spelt_keys[0])
        if keys_in(reply):
            raise InputError("its reply spells several keys or cookies")
    return reply


def _stored_chunks(lines: list[wire.Read], api: Api) -> list[tuple[float, str]]:
    """The lines of a response as its trace keeps them."""
    chunks = [(time, line.decode(errors="backslashreplace")) for line, time in lines if line]
    if api.embeds:
        return [(time, text[:_VECTOR_CHARACTERS_KEPT]) for time, text in chunks[:_VECTOR_LINES_KEPT]]
    return chunks


def _loaded(request: Request, server: Server | None, settings: Settings) -> Loaded:
    """As much as one exchange tells about the model and the server. The tap asks the server nothing."""
    loaded = Loaded(request.settings.model or "", base_url(settings.url or ""), remote=True)
    if server:
        loaded.build = server.name
        if "context" in server.load_settings:
            loaded.context = request.settings.context
    return loaded


def _write_trace(request: Request, events: list[Event]) -> Recording:
    recording = Recording(request=request)
    with closing(TraceWriter(recording)) as writer:
        for event in events:
            recording.add(event)
            problem = writer.write(event)
            if problem:
                recording.notices.append(problem)
    return recording


def _summary(capture: Capture, recording: Recording, evidence: HistoryEvidence) -> ExchangeSummary:
    figures = recording.figures()
    messages = recording.request.messages
    last_message = messages[-1].content[:400] if messages else ""
    summary = ExchangeSummary(
        time=capture.began,
        path=capture.path,
        status=capture.status or None,
        model=figures["model"],
        trace=str(recording.trace) if recording.trace else None,
        prompt=one_line(" ".join(last_message.split()), 120),
        finish_reason=figures["finish_reason"],
        ttft_ms=figures["ttft_ms"],
        tokens_per_second=figures["tokens_per_second"],
        usage=figures["usage"],
        findings=[vars(finding) for finding in recording.findings],
        notices=figures["notices"],
        error=figures["error"],
    )
    if evidence.miss:  # the excerpt quotes the request before, so it is shown and not stored
        summary.cache_miss = evidence.miss + evidence.excerpt
        summary.notices.insert(0, f"The cache cannot be reused: {summary.cache_miss}.")
    return summary
