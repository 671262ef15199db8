"""Making a trace of a captured exchange. It runs in a process of its own, so it never holds up the proxy.

That process keeps a history of its requests, so what is found in one exchange can depend on those recorded before it.
"""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import httpx

from tokenglass.configs import MIB, InputError, Settings, one_line
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.context import running_context, sign_of_a_full_context
from tokenglass.diagnostics.tap.credentials import credentials_of, masked_bytes, without_secret_fields
from tokenglass.diagnostics.tap.history import History, HistoryEvidence
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.traces.writer import TraceWriter
from tokenglass.engine import Reply, Request
from tokenglass.engine.events import Event, Exchange, Loaded, Notice, Prompt, Received, Token
from tokenglass.engine.remote import bodies, wire
from tokenglass.engine.remote.addresses import base_url
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.apis.api import Api
from tokenglass.engine.remote.reader import FIRST_ERROR_STATUS, SERVER_PROBABILITIES, RawResponse, ReplyReader
from tokenglass.engine.remote.secret import MASK, Secret, is_placeholder, masked, masked_error
from tokenglass.engine.remote.servers.server import Server
from tokenglass.engine.text.literals import DEEPEST, is_too_deep
from tokenglass.engine.text.parser import split

# A response of vectors is long, so its trace keeps only the start of it.
_VECTOR_LINES_KEPT = 40
_VECTOR_CHARACTERS_KEPT = 2000  # of each of those lines
_INFLATE_STEP = 4096  # compressed bytes at a time, so that the limit is met before memory runs out

_START_CHARACTERS = 120  # of a message or a reply, for a row
_SEARCHABLE_CHARACTERS = 4000  # of each

_history = History()  # of every request that this process records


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
    spelt_keys = _spelt_keys(response, api, exchange, keys)
    if len(spelt_keys) > 1:
        raise InputError("its reply spells several keys or cookies")
    reader = ReplyReader(api, Secret(key="".join(spelt_keys)), exchange.body, streamed=exchange.streamed)
    reply_events = list(reader.events(response))
    if not spelt_keys:
        exchange.chunks = _stored_chunks(lines, api)
    key_in_reply = any(MASK in event.text for event in reply_events if isinstance(event, Token)) or spelt_keys
    if key_in_reply or masked_bytes(bytes(capture.request), keys) != capture.request:
        reply_events.insert(0, Notice(f"A key or cookie is also in the text, where this trace has {MASK} for it."))

    request = bodies.read(exchange, settings)
    loaded = _loaded(request, api, reader.server, settings)
    prompt = Prompt(1, request.settings.seed, probabilities=SERVER_PROBABILITIES, exchange=exchange)
    events = [loaded, prompt, *reply_events]
    evidence = HistoryEvidence() if api.embeds else _add_history(reader.server, request, events)
    prompt.miss = evidence.miss.reason if evidence.miss else None
    return _summary(capture, _write_trace(request, events), evidence)


def describe_request(capture: Capture, settings: Settings) -> ExchangeSummary:
    """What is known of an exchange before its reply."""
    exchange = Exchange(capture.path, _request_body(capture, credentials_of(capture)), streamed=False, tapped=True)
    request = bodies.read(exchange, settings)
    return ExchangeSummary(
        time=capture.began,
        path=capture.path,
        status=None,
        model=request.settings.model,
        prompt=_start_of(_last_message(request)),
        number=capture.number,
        conversation=_history.conversation_of(request),
        searchable=_last_message(request)[:_SEARCHABLE_CHARACTERS],
    )


def _add_history(server: Server | None, request: Request, events: list[Event]) -> HistoryEvidence:
    """Compare an exchange with the earlier ones. A sign that its prompt was cut goes into its last event."""
    reply = Reply()
    for event in events:
        reply.add(event)
    evidence = _history.add(request, reply, server)
    if reply.done:
        reply.done.unread = evidence.truncation
        knows_context = reply.loaded and reply.loaded.context
        if server and not evidence.truncation and not knows_context:
            reply.done.unread = sign_of_a_full_context(server, request, reply.prompt_tokens)
    return evidence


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
    if is_too_deep(body):
        raise InputError(f"its body nests more than {DEEPEST} levels deep")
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


def _spelt_keys(response: RawResponse, api: Api, exchange: Exchange, keys: list[str]) -> list[str]:
    """The keys that the chunks of a response spell between them, in any part of the reply."""
    spelt = []
    for key in keys:
        if not is_placeholder(key):
            reader = ReplyReader(api, Secret(key=key), None, streamed=exchange.streamed)
            if any(isinstance(event, Received) and not event.quotable for event in reader.events(response)):
                spelt.append(key)
    return spelt


def _stored_chunks(lines: list[wire.Read], api: Api) -> list[tuple[float, str]]:
    """The lines of a response as its trace keeps them."""
    chunks = [(time, line.decode(errors="backslashreplace")) for line, time in lines if line]
    if api.embeds:
        return [(time, text[:_VECTOR_CHARACTERS_KEPT]) for time, text in chunks[:_VECTOR_LINES_KEPT]]
    return chunks


def _loaded(request: Request, api: Api, server: Server | None, settings: Settings) -> Loaded:
    """As much as the tap knows about the model and the server."""
    loaded = Loaded(request.settings.model or "", base_url(settings.url or ""), remote=True)
    if server:
        loaded.build = server.name
        loaded.context = None if api.embeds else running_context(server, settings, request)
    return loaded


def _write_trace(request: Request, events: list[Event]) -> Recording:
    recording = Recording(request=request)
    with closing(TraceWriter(recording)) as writer:
        for event in events:
            recording.add(event)
            problem = writer.write(event)
            if problem:
                recording.notices.append(problem)
        for finding in _history.add_vectors(request, recording.vectors):
            recording.add_finding(finding)
    return recording


def _summary(capture: Capture, recording: Recording, evidence: HistoryEvidence) -> ExchangeSummary:
    figures = recording.figures()
    last_message = _last_message(recording.request)
    calls = [f"{call.name}({call.arguments})" for call in recording.calls]
    texts = [last_message, recording.text, *calls]
    summary = ExchangeSummary(
        time=capture.began,
        path=capture.path,
        status=capture.status or None,
        model=figures["model"],
        trace=str(recording.trace) if recording.trace else None,
        prompt=_start_of(last_message),
        finish_reason=_finish_reason(recording),
        ttft_ms=figures["ttft_ms"],
        tokens_per_second=figures["tokens_per_second"],
        usage=figures["usage"],
        findings=[vars(finding) for finding in recording.findings],
        notices=figures["notices"],
        error=figures["error"],
        number=capture.number,
        conversation=evidence.conversation,
        reply=_start_of(split(recording.parts).answer),
        calls=[call.name for call in recording.calls],
        total_ms=capture.total_ms,
        prompt_ms=recording.prompt_ms,
        context=recording.loaded.context if recording.loaded else None,
        searchable="\n".join(text[:_SEARCHABLE_CHARACTERS] for text in texts),
    )
    miss = evidence.miss
    if miss:  # the excerpt quotes the request before, so it is shown and not stored
        summary.cache_miss = miss.reason + miss.excerpt
        summary.miss_tokens = miss.tokens
        summary.miss_ms = miss.ms
        summary.notices.insert(0, f"The cache cannot be reused: {summary.cache_miss}. {_cost(summary)}".strip())
    return summary


def _finish_reason(recording: Recording) -> str | None:
    """The server's own, and never one that it should have sent. Tokenglass's stands only where it says more."""
    done = recording.done
    if done is None:
        return None
    return done.finish_reason if done.finish_reason in ("cancelled", "context", "loop") else done.reported


def _cost(summary: ExchangeSummary) -> str:
    """A sentence on what a cache miss cost, as far as the server's figures tell."""
    if summary.miss_tokens is not None:
        seconds = f", about {summary.miss_ms / 1000:.1f} s" if summary.miss_ms is not None else ""
        return f"That cost {summary.miss_tokens:,} tokens{seconds}."
    prompt_tokens = summary.usage.get("prompt_tokens")
    if prompt_tokens is None or summary.prompt_ms is None:
        return ""
    whole = f"the whole prompt has {prompt_tokens:,} tokens and took {summary.prompt_ms / 1000:.1f} s"
    return f"The server does not tell what it had cached; {whole}."


def _last_message(request: Request) -> str:
    return request.messages[-1].content if request.messages else ""


def _start_of(text: str) -> str:
    return one_line(" ".join(text[: 4 * _START_CHARACTERS].split()), _START_CHARACTERS)
