"""A server under load. The client only notes bytes and times while it runs, and reads the replies afterwards.

Each request carries a mark of its own, which its prompt calls a ticket number. That keeps caches from answering, and
shows a reply that has taken text from another request.
"""

import asyncio
import copy
import json
import random
import re
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tokenglass.configs import MIB, InputError, Settings
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.bench.measure import Sample, keep_trace, words_in
from tokenglass.diagnostics.bench.plan import Load, Test
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Listener, Message, Request
from tokenglass.engine.events import Event, Exchange, Loaded, Progress, Prompt
from tokenglass.engine.remote import bodies, wire
from tokenglass.engine.remote.addresses import is_local
from tokenglass.engine.remote.apis import api_of
from tokenglass.engine.remote.apis.api import Api, Record, records_in
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import stalled
from tokenglass.engine.remote.reader import FIRST_ERROR_STATUS, RawResponse, ReplyReader
from tokenglass.engine.remote.secret import Secret
from tokenglass.engine.remote.transport import BODY_LIMIT

_MARK = re.compile(r"\d{4}-\d{4}")  # digits, which even a small model can copy
_FRAME_TOKENS = 30  # of a made-up prompt, set aside for what surrounds its prose
_PROSE_STRIDE = 37  # words between the starts of two requests' prose
_MOST_TRACES = 5  # of replies that hold another request's mark


@dataclass
class LoadSample(Sample):
    """One run of all the requests."""

    seconds: float = 0.0
    whole_ms: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    crosstalk: list[dict[str, Any]] = field(default_factory=list)  # replies that hold another request's mark
    marks_echoed: int = 0  # replies that hold their own mark; only such a model would show another's


@dataclass
class _LoadRequest:
    """One request of a run, and what came back for it."""

    mark: str
    exchange: Exchange
    reads: list[wire.Read] = field(default_factory=list)
    status: int = 0
    error: str | None = None
    elapsed_ms: float = 0.0

    def response(self) -> RawResponse:
        """What to read. A request whose connection failed counts as failed, however much of its reply had come."""
        if self.error and self.status < FIRST_ERROR_STATUS:
            return RawResponse([], self.status, self.error)
        return RawResponse(self.reads, self.status)


def recorded_requests(names: list[str]) -> list[Exchange]:
    """The requests in these traces, or for `all` in every trace of the tap, oldest first."""
    everything = names == ["all"]
    if everything:
        paths = [path for path in reversed(traces.stored()) if traces.kind(path) == "reply"]
    else:
        paths = [traces.find(name) for name in names]
    exchanges = []
    for path in paths:
        prompt = traces.load(path).prompt
        exchange = prompt.exchange if prompt else None
        if exchange is None or (everything and not exchange.tapped):
            continue
        if not api_of(exchange).embeds:
            exchanges.append(exchange)
    if not exchanges:
        raise InputError("--replay needs traces of requests to a server: record a session with `tokenglass tap`")
    if any(exchange.missing_images for exchange in exchanges):
        raise InputError("--replay needs the images of its traces, in `images/` beside them")
    return exchanges


def measure_load(endpoint: Endpoint, test: Test, settings: Settings, listener: Listener) -> LoadSample:
    """Send all the requests of a load test, and then read and measure their replies."""
    load = test.load
    assert load
    loaded = endpoint.load(settings=settings)
    if load.replayed:
        requests = _replayed_requests(load, loaded.name)
    else:
        requests = _made_up_requests(endpoint, test, load, settings)

    began = time.perf_counter()
    client = _LoadClient(loaded.source.removesuffix("/v1"), load, settings, listener)
    asyncio.run(client.send_all(requests))
    run = LoadSample(seconds=time.perf_counter() - began)

    marks = {request.mark for request in requests}
    for request in requests:
        events = _events(request, loaded, settings)
        reply = Recording(request=bodies.read(request.exchange, settings))
        reply.add_all(events)
        if reply.error:
            place = f"{request.exchange.path}: " if load.replayed else ""
            run.failures[place + reply.error[:200]] += 1
            continue
        run.add(reply, forced=not load.replayed)
        run.whole_ms.append(request.elapsed_ms)
        _note_marks(run, request.mark, marks, reply, events)
    return run


def _events(request: _LoadRequest, loaded: Loaded, settings: Settings) -> list[Event]:
    exchange = request.exchange
    reader = ReplyReader(api_of(exchange), Secret(settings.api_key_env), exchange.body, streamed=exchange.streamed)
    return [loaded, Prompt(1, None, exchange=exchange), *reader.events(request.response(), loaded.context)]


def _note_marks(run: LoadSample, mark: str, marks: set[str], reply: Recording, events: list[Event]) -> None:
    """Add to a run whether the reply to `mark` holds that, and which of the run's other `marks` it holds."""
    quoted = marks.intersection(_MARK.findall(reply.text))
    if mark in quoted:
        run.marks_echoed += 1
    for other in sorted(quoted - {mark}):
        trace = keep_trace(reply.request, events) if len(run.crosstalk) < _MOST_TRACES else None
        run.crosstalk.append({"mark": mark, "other": other, "reply": reply.text[:300], "trace": trace})


def _new_marks(count: int) -> list[str]:
    """Different marks, which are also new each run, so that no earlier run's cache answers."""
    numbers = random.SystemRandom().sample(range(10**7, 10**8), count)
    return [f"{number // 10**4}-{number % 10**4:04}" for number in numbers]


def _made_up_requests(endpoint: Endpoint, test: Test, load: Load, settings: Settings) -> list[_LoadRequest]:
    """Requests with about the test's prompt length, each of which must write the test's number of tokens."""
    forced = settings.changed(max_tokens=test.n_gen or -1, ignore_eos=True, stop=())
    prose = PROSE.split()
    word_count = words_in(max(0, test.n_prompt - _FRAME_TOKENS))
    requests = []
    for number, mark in enumerate(_new_marks(load.requests)):
        start = _PROSE_STRIDE * number
        filler = " ".join(prose[index % len(prose)] for index in range(start, start + word_count))
        text = f"Ticket {mark}. {filler}\n\nRepeat the ticket number, then go on with the story."
        seeded = forced.changed(seed=number) if forced.seed in (None, -1) else forced
        exchange = endpoint.prepare(Request([Message("user", text)], seeded, scored=False))
        requests.append(_LoadRequest(mark, exchange))
    return requests


def _replayed_requests(load: Load, model: str) -> list[_LoadRequest]:
    """The recorded session, over and over. One pass has one mark, so only its own requests share a cache."""
    marks = _new_marks(load.requests)
    requests = []
    for number in range(load.requests):
        pass_number, position = divmod(number, len(load.replayed))
        mark = marks[pass_number]
        requests.append(_LoadRequest(mark, _with_mark(load.replayed[position], mark, model)))
    return requests


def _with_mark(exchange: Exchange, mark: str, model: str) -> Exchange:
    """A recorded request for this model, with the mark before its first text."""
    api = api_of(exchange)
    body = copy.deepcopy(exchange.body) | {"model": model}
    for holder, key in _places_of_first_text(api, body):
        if isinstance(holder.get(key), str):
            holder[key] = f"Ticket {mark}. {holder[key]}"
            break
    if exchange.streamed:
        body = api.asking_for_usage(body)
    return Exchange(exchange.path, body, exchange.streamed)


def _places_of_first_text(api: Api, body: Record) -> list[tuple[Record, str]]:
    """Where a request's first text may be, as objects and their keys, in the order in which to look."""
    places = []
    if api.system_key:
        places += _text_places(body, api.system_key)
    places.append((body, api.turns_key))
    turns = records_in(body.get(api.turns_key))
    if turns:
        places += _text_places(turns[0], "content")
    return places


def _text_places(holder: Record, key: str) -> list[tuple[Record, str]]:
    """Where some content begins, whether it is a string or a list of blocks."""
    blocks = records_in(holder.get(key))
    return [(blocks[0], "text")] if blocks else [(holder, key)]


class _LoadClient:
    """Sends the requests of one run to the server at `root`, and notes in each what comes back."""

    def __init__(self, root: str, load: Load, settings: Settings, listener: Listener) -> None:
        self._root = root
        self._load = load
        self._settings = settings
        self._listener = listener
        self._slots = asyncio.Semaphore(load.concurrency) if load.concurrency else nullcontext()
        self._finished = 0

    async def send_all(self, requests: list[_LoadRequest]) -> None:
        """With a rate, the requests arrive as a Poisson process. Without one, they all arrive at once."""
        arrivals = random.Random(0)
        rate = self._load.rate
        async with self._session() as session:
            tasks: list[asyncio.Task[None]] = []
            for request in requests:
                gap = arrivals.expovariate(rate) if rate and tasks else 0
                await asyncio.sleep(gap)
                tasks.append(asyncio.create_task(self._send(session, request, len(requests))))
            await asyncio.gather(*tasks)

    def _session(self) -> aiohttp.ClientSession:
        secret = Secret(self._settings.api_key_env)
        seconds = self._settings.timeout
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={**secret.headers, "Accept-Encoding": "identity", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds),
            trust_env=not is_local(self._root),
        )

    async def _send(self, session: aiohttp.ClientSession, request: _LoadRequest, total: int) -> None:
        """Send one request. As in vLLM's benchmark, its clock starts when it gets a slot."""
        url = self._root + request.exchange.path
        data = json.dumps(request.exchange.body).encode()
        async with self._slots:
            began = time.perf_counter()
            try:
                async with session.post(url, data=data, allow_redirects=False) as response:
                    await self._receive(response, request, began)
            except TimeoutError:
                request.error = str(stalled(self._settings.timeout))
            except aiohttp.ClientConnectorError:
                request.error = "cannot connect"
            except (aiohttp.ClientError, OSError):
                request.error = wire.CUT
            request.elapsed_ms = (time.perf_counter() - began) * 1000
            self._finished += 1
        self._listener(Progress("Sending requests", self._finished, total))

    async def _receive(self, response: aiohttp.ClientResponse, request: _LoadRequest, began: float) -> None:
        """Note each read with its time. Raises TimeoutError for a response that makes no progress."""
        request.status = response.status
        size = 0
        progress_ms = 0.0
        async for data in response.content.iter_any():
            now_ms = (time.perf_counter() - began) * 1000
            request.reads.append((data, now_ms))
            size += len(data)
            if b"{" in data:  # a keep-alive is no progress
                progress_ms = now_ms
            if size > BODY_LIMIT:
                request.error = f"the server's answer is over the limit of {BODY_LIMIT // MIB} MiB"
                return
            if now_ms - progress_ms > 1000 * self._settings.timeout:
                raise TimeoutError
