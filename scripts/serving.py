"""Measures the tap and the load client, and prints Markdown.

    python scripts/serving.py [-m MODEL] [PART ...]

The parts are the functions in PARTS. `tap`, `crowd` and `client` use a mock server in another process, which sends a
token every 10 ms. `timings` needs llama-server on PATH.
"""

import argparse
import asyncio
import json
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple

import aiohttp
import psutil
from aiohttp import web
from pairs import TABLE_HEAD, TOKENGLASS, interleaved, parts_parser, report, temporary_home

from tokenglass.diagnostics import traces
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.remote.launch import LaunchedServer

TOKEN_GAP_SECONDS = 0.01
MAX_REQUEST_BYTES = 32 << 20
CROWD_CLIENTS = 16
CROWD_EXCHANGES = 2000
EXCHANGES_PER_MEMORY_SAMPLE = 500
TIMED_REQUESTS = 16
# llama-server logs one such line of each kind for each request.
TIMING_LINE = re.compile(r"(prompt eval|eval|total) time = +([\d.]+) ms / +(\d+) tokens")
SCREEN_START_SECONDS = 5
TIMING_KINDS = ("prompt eval", "eval", "total")


def sse_event(record):
    return b"data: %s\n\n" % json.dumps(record).encode()


async def stream_completion(request):
    """Echoes the prompt's first word, then counts. The schedule is fixed, so a late token delays no other."""
    body = await request.json()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    prompt = body["messages"][-1]["content"]
    token_count = body["max_tokens"]
    start = time.perf_counter()
    for index in range(token_count):
        due = start + TOKEN_GAP_SECONDS * (index + 1)
        await asyncio.sleep(due - time.perf_counter())
        text = prompt.split()[0] if index == 0 else f" {index}"
        finish_reason = "length" if index == token_count - 1 else None
        choice = {"delta": {"content": text}, "finish_reason": finish_reason}
        await response.write(sse_event({"choices": [choice]}))

    characters = sum(len(str(message.get("content"))) for message in body["messages"])
    usage = {"prompt_tokens": characters // 4 + 9, "completion_tokens": token_count}
    await response.write(sse_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
    return response


async def list_models(_request):
    return web.json_response({"data": [{"id": "mock"}]})


def serve_mock(port):
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.post("/v1/chat/completions", stream_completion), web.get("/v1/models", list_models)])
    web.run_app(app, host="127.0.0.1", port=port)


def mock():
    """Runs the mock server in another process, for the length of a `with` block."""
    return LaunchedServer(f"{shlex.join([sys.executable, __file__])} --mock {{port}}", timeout=60)


@contextmanager
def tapped_mock():
    """Yields the URL of a mock server, and that of a tap in front of it."""
    with mock() as server:
        command = f"{TOKENGLASS} tap --headless --url {server.url} --port {{port}}"
        with LaunchedServer(command, timeout=60) as proxy:
            yield server.url, proxy.url


class Exchange(NamedTuple):
    """A streamed reply, as its client saw it."""

    first_token_ms: float
    tokens_per_second: float  # after the first token
    body: bytes


async def exchange(session, url, first_word, token_count):
    """Sends a prompt that starts with `first_word`, and times the reply."""
    request = {
        "model": "mock",
        "stream": True,
        "max_tokens": token_count,
        "messages": [{"role": "user", "content": f"{first_word} " + "word " * 200}],
    }
    arrivals = []
    chunks = []
    start = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=request) as response:
        async for chunk in response.content.iter_any():
            arrivals.append(time.perf_counter())
            chunks.append(chunk)

    streaming_seconds = arrivals[-1] - arrivals[0] or 1  # a reply that came in one read took no time
    return Exchange(
        first_token_ms=1000 * (arrivals[0] - start),
        tokens_per_second=(token_count - 1) / streaming_seconds,
        body=b"".join(chunks),
    )


async def lone_exchange(url):
    await asyncio.sleep(0.05)  # the tap writes the last trace meanwhile
    async with aiohttp.ClientSession() as session:
        return await exchange(session, url, "Hello", token_count=32)


def tap(_model):
    """Times one client's replies through the tap, against those straight from the server."""
    with tapped_mock() as (server_url, tap_url):
        time_tap(tap_url, server_url, "the tap")


def time_tap(tap_url, server_url, name):
    pairs = interleaved(
        101,
        lambda _: asyncio.run(lone_exchange(tap_url)),
        lambda _: asyncio.run(lone_exchange(server_url)),
    )
    first_tokens = [(tapped.first_token_ms, direct.first_token_ms) for tapped, direct in pairs]
    rates = [(tapped.tokens_per_second, direct.tokens_per_second) for tapped, direct in pairs]
    report(f"First token through {name}", first_tokens, "ms")
    report(f"Rate through {name}", rates)


def screen(_model):
    """Times the same with the tap's screen open in tmux, where it shows each reply as it comes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with mock() as server:
        tmux = ["tmux", "-L", f"tokenglass-{port}"]
        command = f"{TOKENGLASS} tap --url {server.url} --port {port}"
        subprocess.run([*tmux, "new-session", "-d", "-x", "160", "-y", "48", command], check=True)
        try:
            time.sleep(SCREEN_START_SECONDS)
            time_tap(f"http://127.0.0.1:{port}", server.url, "the tap with its screen")
        finally:
            subprocess.run([*tmux, "kill-server"], check=True)


def find_tap_process():
    descendants = psutil.Process().children(recursive=True)
    taps = [process for process in descendants if "--headless" in process.cmdline()]
    return taps[-1]


async def run_crowd(url, tap_process):
    """Returns the numbers of the exchanges that got a wrong reply, and the tap's memory in MiB by exchange."""
    numbers = iter(range(CROWD_EXCHANGES))  # each client takes the next from this one iterator
    wrong_replies = []
    memory_mib = {}

    async def run_client():
        async with aiohttp.ClientSession() as session:
            for number in numbers:
                reply = await exchange(session, url, f"mark{number}", token_count=16)
                marks = re.findall(rb"mark(\d+)", reply.body)
                if marks != [b"%d" % number]:
                    wrong_replies.append(number)
                if (number + 1) % EXCHANGES_PER_MEMORY_SAMPLE == 0:
                    memory_mib[number + 1] = round(tap_process.memory_info().rss / 2**20)

    await asyncio.gather(*(run_client() for _ in range(CROWD_CLIENTS)))
    return wrong_replies, memory_mib


def count_intact_traces(paths):
    """Counts the distinct marks that a trace holds both in its request and in its reply."""
    marks = set()
    for path in paths:
        recording = traces.load(path)
        request_mark = recording.request.messages[0].content.split()[0]
        reply_mark = recording.text.split()[0]
        if reply_mark == request_mark:
            marks.add(reply_mark)
    return len(marks)


def crowd(_model):
    """Sends many clients through the tap at once, and checks by a mark in each exchange that none gets mixed up."""
    earlier_traces = set(traces.stored())
    with tapped_mock() as (_, tap_url):
        wrong_replies, memory_mib = asyncio.run(run_crowd(tap_url, find_tap_process()))
    intact = count_intact_traces(set(traces.stored()) - earlier_traces)
    print(
        f"\n{len(wrong_replies)} wrong replies; {intact} of {CROWD_EXCHANGES:,} traces hold their own reply; "
        f"MiB by exchange: {memory_mib}\n"
    )


def bench(url, *flags):
    """Runs `tokenglass bench` against a server, and returns its rows."""
    command = [TOKENGLASS, "bench", "--url", url, "--json", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, check=True)
    return json.loads(result.stdout)


def client(_model):
    """Compares what the load client measures with the mock's fixed schedule."""
    with mock() as server:
        for row in bench(server.url, "--concurrency", "1,64", "-n", 200, "--num-prompts", 64):
            streams = row["concurrency"]
            rate_limit = streams / TOKEN_GAP_SECONDS
            gap_ms = 1000 * TOKEN_GAP_SECONDS
            report(f"Load of {streams} against the mock's limit", [(row["output_throughput"], rate_limit)])
            report("Its median first token against the mock's", [(row["ttft_ms"]["median"], gap_ms)], "ms")


class Timing(NamedTuple):
    """One line of llama-server's timings."""

    ms: float
    tokens: int


def read_timings(log):
    """Returns the timings of the last TIMED_REQUESTS in llama-server's log, by kind."""
    line_count = TIMED_REQUESTS * len(TIMING_KINDS)
    by_kind = {kind: [] for kind in TIMING_KINDS}
    for kind, ms, tokens in TIMING_LINE.findall(log)[-line_count:]:
        by_kind[kind].append(Timing(float(ms), int(tokens)))
    return by_kind


def timings(model):
    """Compares what the load client measures with the timings that llama-server logs."""
    with tempfile.NamedTemporaryFile("r") as log:
        command = f"llama-server -m {shlex.quote(model)} -np 4 -c 4096 --port {{port}} > {log.name} 2>&1"
        with LaunchedServer(command, timeout=120) as server:
            (row,) = bench(server.url, "--concurrency", 4, "--num-prompts", TIMED_REQUESTS, "-p", 64, "-n", 48)
        logged = read_timings(log.read())

    prompt_ms = statistics.median(timing.ms for timing in logged["prompt eval"])
    token_ms = statistics.median(timing.ms / (timing.tokens - 1) for timing in logged["eval"])
    request_ms = statistics.median(timing.ms for timing in logged["total"])
    token_count = sum(timing.tokens for timing in logged["eval"])
    report("First token against its prompt time", [(row["ttft_ms"]["median"], prompt_ms)], "ms")
    report("Time per token against its own", [(row["tpot_ms"]["median"], token_ms)], "ms")
    report("Whole request against its own", [(row["e2el_ms"]["median"], request_ms)], "ms")
    report("Tokens written against its count", [(row["total_output_tokens"], token_count)], "tokens")


PARTS = {part.__name__: part for part in (tap, screen, crowd, client, timings)}


def main():
    parser = parts_parser(__doc__, PARTS)
    parser.add_argument("--mock", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.mock:
        serve_mock(port=arguments.mock)
        return

    model = str(resolve(arguments.model))
    print(TABLE_HEAD)
    with temporary_home():
        for name in arguments.parts or PARTS:
            PARTS[name](model)


if __name__ == "__main__":
    main()
