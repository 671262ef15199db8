"""Measures the tap and the load client, and prints Markdown.

    python scripts/serving.py [-m MODEL] [PART ...]

The parts are the functions in PARTS. `tap`, `crowd` and `client` use a mock server in another process, which sends a
token every 10 ms. `timings` needs llama-server on PATH.
"""

import argparse
import asyncio
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web
from pairs import HEAD, interleaved, report

from tokenglass.diagnostics import traces
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.remote.launch import Launched

TOKENGLASS = str(Path(sys.executable).with_name("tokenglass"))
GAP = 0.01


async def answer(request):
    """Echoes the prompt's first word, then counts. The schedule is fixed, so a late token delays no other."""
    body, reply = await request.json(), web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    prompt, count, began = body["messages"][-1]["content"], body["max_tokens"], time.perf_counter()
    for at in range(count):
        await asyncio.sleep(began + GAP * (at + 1) - time.perf_counter())
        choice = {
            "delta": {"content": f" {at}" if at else prompt.split()[0]},
            "finish_reason": "length" if at == count - 1 else None,
        }
        await reply.write(b"data: %s\n\n" % json.dumps({"choices": [choice]}).encode())
    characters = sum(len(str(message.get("content"))) for message in body["messages"])
    usage = {"prompt_tokens": characters // 4 + 9, "completion_tokens": count}
    await reply.write(b"data: %s\n\ndata: [DONE]\n\n" % json.dumps({"choices": [], "usage": usage}).encode())
    return reply


async def models(_):
    return web.json_response({"data": [{"id": "mock"}]})


def mock():
    return Launched(f"{shlex.join([sys.executable, __file__])} --mock {{port}}", 60)


@contextmanager
def tapped():
    with mock() as server, Launched(f"{TOKENGLASS} tap --headless --url {server.url} --port {{port}}", 60) as proxy:
        yield server.url, proxy.url


async def exchange(session, url, word, count):
    """The first token's time in ms, the tokens a second after it, and the bytes."""
    body = {
        "model": "mock",
        "stream": True,
        "max_tokens": count,
        "messages": [{"role": "user", "content": f"{word} " + "word " * 200}],
    }
    began = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        reads = [(time.perf_counter(), data) async for data in reply.content.iter_any()]
    return 1000 * (reads[0][0] - began), (count - 1) / (reads[-1][0] - reads[0][0] or 1), b"".join(d for _, d in reads)


async def alone(url):
    await asyncio.sleep(0.05)  # the tap writes the last trace meanwhile
    async with aiohttp.ClientSession() as session:
        return await exchange(session, url, "Hello", 32)


def tap(_):
    with tapped() as (direct, through):
        pairs = interleaved(101, lambda _: asyncio.run(alone(through)), lambda _: asyncio.run(alone(direct)))
    report("First token through the tap", [(a[0], b[0]) for a, b in pairs], "ms")
    report("Rate through the tap", [(a[1], b[1]) for a, b in pairs])


def crowd(_):
    """16 clients and 2,000 exchanges, each with its own mark."""
    memory, wrong = {}, []

    async def client(url, numbers):
        async with aiohttp.ClientSession() as session:
            for number in numbers:
                if re.findall(rb"mark(\d+)", (await exchange(session, url, f"mark{number}", 16))[2]) != [
                    b"%d" % number
                ]:
                    wrong.append(number)
                if number % 500 == 499:
                    memory[number + 1] = round(process.memory_info().rss / 2**20)

    async def everyone(url, numbers):
        await asyncio.gather(*(client(url, numbers) for _ in range(16)))

    before = set(traces.stored())
    with tapped() as (_, through):
        process = [each for each in psutil.Process().children(recursive=True) if "--headless" in each.cmdline()][-1]
        asyncio.run(everyone(through, iter(range(2000))))
    kept = [traces.load(path) for path in set(traces.stored()) - before]
    whole = {
        each.text.split()[0] for each in kept if each.text.split()[0] == each.request.messages[0].content.split()[0]
    }
    print(
        f"\n{len(wrong)} wrong replies; {len(whole)} of 2,000 traces hold their own reply; MiB by exchange: {memory}\n"
    )


def bench(url, *flags):
    command = [TOKENGLASS, "bench", "--url", url, "--json", *map(str, flags)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def client(_):
    with mock() as server:
        for row in bench(server.url, "--concurrency", "1,64", "-n", 200, "--num-prompts", 64):
            streams = row["concurrency"]
            report(f"Load of {streams} against the mock's limit", [(row["output_throughput"], streams / GAP)])
            report("Its median first token against the mock's", [(row["ttft_ms"]["median"], 1000 * GAP)], "ms")


def timings(model):
    with tempfile.NamedTemporaryFile("r") as log:
        with Launched(
            f"llama-server -m {shlex.quote(model)} -np 4 -c 4096 --port {{port}} > {log.name} 2>&1", 120
        ) as server:
            (row,) = bench(server.url, "--concurrency", 4, "--num-prompts", 16, "-p", 64, "-n", 48)
        lines = re.findall(r"(prompt eval|eval|total) time = +([\d.]+) ms / +(\d+) tokens", log.read())[-48:]
    ms, tokens = ({kind: [float(line[at]) for line in lines if line[0] == kind] for kind, *_ in lines} for at in (1, 2))
    gaps = [each / (count - 1) for each, count in zip(ms["eval"], tokens["eval"], strict=True)]
    report(
        "First token against its prompt time", [(row["ttft_ms"]["median"], statistics.median(ms["prompt eval"]))], "ms"
    )
    report("Time per token against its own", [(row["tpot_ms"]["median"], statistics.median(gaps))], "ms")
    report("Whole request against its own", [(row["e2el_ms"]["median"], statistics.median(ms["total"]))], "ms")
    report("Tokens written against its count", [(row["total_output_tokens"], sum(tokens["eval"]))], "tokens")


PARTS = {part.__name__: part for part in (tap, crowd, client, timings)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("-m", "--model", default=STARTER)
    parser.add_argument("--mock", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.mock:
        app = web.Application(client_max_size=1 << 25)
        app.add_routes([web.post("/v1/chat/completions", answer), web.get("/v1/models", models)])
        sys.exit(web.run_app(app, host="127.0.0.1", port=arguments.mock))
    gguf = str(resolve(arguments.model))
    print(HEAD)
    with tempfile.TemporaryDirectory() as os.environ["TOKENGLASS_HOME"]:
        for part in arguments.parts or PARTS:
            PARTS[part](gguf)
