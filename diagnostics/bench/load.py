"""A server under load. The client only notes bytes and times while it runs, and reads the replies afterwards."""

import asyncio
import copy
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.bench.measure import Sample, keep_trace
from tokenglass.diagnostics.bench.plan import Load, Test
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Listener, Message, Request
from tokenglass.engine.events import Event, Exchange, Failed, Loaded, Progress, Prompt
from tokenglass.engine.remote import bodies, reading, wire
from tokenglass.engine.remote.apis import EMBEDDINGS, listed
from tokenglass.engine.remote.chunks import Assembler
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import refusal, stalled, words
from tokenglass.engine.remote.secret import Secret
from tokenglass.engine.remote.served import is_local
from tokenglass.engine.remote.transport import BODY_LIMIT

_MARK = re.compile(r"\d{4}-\d{4}")  # digits, which even a small model can copy


@dataclass
class _Flight:
    mark: str
    exchange: Exchange
    reads: list[wire.Read] = field(default_factory=list)
    status: int = 0
    error: str | None = None
    ms: float = 0.0


@dataclass
class Loading(Sample):
    """One run of all the requests."""

    seconds: float = 0.0
    whole_ms: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    crossed: list[dict[str, Any]] = field(default_factory=list)
    echoed: int = 0  # replies that hold their own mark; only such a model would show another's


def tapped(names: list[str]) -> list[Exchange]:
    """The requests in these traces, or for `all` in every trace of the tap, oldest first."""
    paths = (
        [p for p in reversed(traces.stored()) if traces.kind(p) == "reply"]
        if names == ["all"]
        else [*map(traces.find, names)]
    )
    prompts = (traces.load(path).prompt for path in paths)
    found = [p.exchange for p in prompts if p and p.exchange and (p.exchange.tapped or names != ["all"])]
    if not (found := [each for each in found if bodies.api_of(each) is not EMBEDDINGS]):
        raise InputError("--replay needs traces of requests to a server: record a session with `tokenglass tap`")
    if any(each.missing_images for each in found):
        raise InputError("--replay needs the images of its traces, in `images/` beside them")
    return found


def _marked(exchange: Exchange, mark: str, model: str) -> Exchange:
    """With the mark before its first text, so that two passes over a session share no cache."""
    body, key = copy.deepcopy(exchange.body) | {"model": model}, bodies.api_of(exchange).turns
    first = next(iter(listed(body.get(key))), {})
    holders = [body, first, *listed(body.get("system"))[:1], *listed(first.get("content"))[:1]]
    places = ((each, name) for each in holders for name in ("system", "instructions", key, "content", "text"))
    for holder, name in [place for place in places if isinstance(place[0].get(place[1]), str)][:1]:
        holder[name] = f"Ticket {mark}. {holder[name]}"
    if exchange.streamed and exchange.path.endswith("completions"):
        body["stream_options"] = {"include_usage": True}
    return Exchange(exchange.path, body, exchange.streamed)


def _flights(endpoint: Endpoint, test: Test, load: Load, settings: Settings, model: str) -> Iterator[_Flight]:
    """The marks are new each run, so that no earlier run's cache answers."""
    marks = [f"{n // 10**4}-{n % 10**4:04}" for n in random.SystemRandom().sample(range(10**7, 10**8), load.requests)]
    forced, prose = settings.changed(max_tokens=test.n_gen or -1, ignore_eos=True, stop=()), PROSE.split()
    for number in range(load.requests):
        if load.replayed:
            mark = marks[number // len(load.replayed)]
            yield _Flight(mark, _marked(load.replayed[number % len(load.replayed)], mark, model))
            continue
        filler = " ".join(prose[(37 * number + at) % len(prose)] for at in range(max(0, test.n_prompt - 30) * 6 // 7))
        text = f"Ticket {marks[number]}. {filler}\n\nRepeat the ticket number, then go on with the story."
        seeded = forced.changed(seed=number) if forced.seed in (None, -1) else forced
        yield _Flight(marks[number], endpoint.prepare(Request([Message("user", text)], seeded, scored=False)))


async def _fly(flights: list[_Flight], load: Load, root: str, settings: Settings, listener: Listener) -> None:
    """Arrivals are a Poisson process. As in vLLM, a request's clock starts when it gets its turn."""
    gate, arrivals, done = (
        asyncio.Semaphore(load.concurrency) if load.concurrency else nullcontext(),
        random.Random(0),
        0,
    )
    headers = {
        **Secret(settings.api_key_env).headers,
        "Accept-Encoding": "identity",
        "Content-Type": "application/json",
    }
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=settings.timeout, sock_read=settings.timeout)

    async def one(flight: _Flight, session: aiohttp.ClientSession) -> None:
        nonlocal done
        data, size, last = json.dumps(flight.exchange.body).encode(), 0, 0.0
        async with gate:
            began = time.perf_counter()
            try:
                async with session.post(root + flight.exchange.path, data=data, allow_redirects=False) as answer:
                    flight.status = answer.status
                    async for read in answer.content.iter_any():
                        flight.reads.append((read, now := (time.perf_counter() - began) * 1000))
                        last = now if b"{" in read else last  # a keep-alive is no progress
                        if (size := size + len(read)) > BODY_LIMIT or now - last > 1000 * settings.timeout:
                            raise TimeoutError
            except (aiohttp.ClientError, OSError) as error:
                unreached = isinstance(error, aiohttp.ClientConnectorError)
                flight.error = (
                    str(stalled(settings.timeout))
                    if isinstance(error, TimeoutError)
                    else "cannot connect"
                    if unreached
                    else wire.CUT
                )
            flight.ms, done = (time.perf_counter() - began) * 1000, done + 1
        listener(Progress("Loading the server", done, len(flights)))

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout, trust_env=not is_local(root)
    ) as session:
        tasks: list[asyncio.Task[None]] = []
        for flight in flights:
            await asyncio.sleep(arrivals.expovariate(load.rate) if load.rate and tasks else 0)
            tasks.append(asyncio.create_task(one(flight, session)))
        await asyncio.gather(*tasks)


def _events(flight: _Flight, loaded: Loaded, secret: Secret) -> Iterator[Event]:
    yield from (loaded, Prompt(1, None, exchange=flight.exchange))
    assembler, exchange = Assembler(), flight.exchange
    try:
        if flight.status >= 300:
            data = b"".join(read for read, _ in flight.reads)
            raise refusal(flight.status, secret.mask(words(wire.loaded(data) or data.decode(errors="replace"))))
        if flight.error:
            raise EngineError(flight.error)
        yield from reading.events(flight.reads, bodies.api_of(exchange), exchange.streamed, secret, assembler)
        yield from reading.conclude(assembler, loaded.context)
        yield assembler.end()
    except EngineError as error:
        yield Failed(str(error), "other")


def take(endpoint: Endpoint, test: Test, settings: Settings, listener: Listener) -> Loading:
    assert test.load
    loaded, found, secret = endpoint.load(settings=settings), Loading(), Secret(settings.api_key_env)
    flights, began = [*_flights(endpoint, test, test.load, settings, loaded.name)], time.perf_counter()
    asyncio.run(_fly(flights, test.load, loaded.source.removesuffix("/v1"), settings, listener))
    found.seconds, marks = time.perf_counter() - began, {flight.mark for flight in flights}
    for flight in flights:
        reply = Recording(request=bodies.read(flight.exchange, settings))
        for event in (events := [*_events(flight, loaded, secret)]):
            reply.add(event)
        if reply.error:
            found.failures[f"{flight.exchange.path}: " * bool(test.load.replayed) + reply.error[:200]] += 1
            continue
        found.add(reply, forced=not test.load.replayed)
        found.whole_ms.append(flight.ms)
        found.echoed += flight.mark in (said := {*_MARK.findall(reply.text)})
        for other in sorted(said & marks - {flight.mark}):
            trace = None if found.crossed[4:] else keep_trace(reply.request, events)
            found.crossed.append({"mark": flight.mark, "other": other, "reply": reply.text[:300], "trace": trace})
    return found
