"""Measures what a long conversation costs, and prints Markdown.

    python scripts/long_sessions.py [-m MODEL] [PART ...]

`growth` needs a model that was trained on more than 4,096 tokens. `session` and `screenshots` go through the tap.
"""

import argparse
import base64
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from queue import Queue

import httpx
from pairs import HEAD, interleaved, report
from PIL import Image
from serving import mock

from tokenglass.configs import paths
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.detectors.reply.structure import Schemas
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine, Message, Settings
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER

TOKENGLASS = str(Path(sys.executable).with_name("tokenglass"))
TURNS = 300


def words(count, seed):
    return " ".join(random.Random(seed).choices(PROSE.split(), k=count))


def growth(model):
    """The turn that takes a cache of about 4,000 tokens past 4,096, against the same turn under -c 8192."""
    replies = {}

    def turn(context):
        with Engine(model=model, context=context, max_tokens=8, temperature=0) as engine:
            length = next(count for count in range(3800, 0, -20) if engine.count(words(count, 0)) < 4000)
            messages = [Message("user", words(length, 0))]
            messages += [Message("assistant", engine.chat(messages).text), Message("user", words(100, 1))]
            replies[context] = reply = engine.chat(messages)
        assert reply.loaded.context == 8192 and reply.cached_tokens > 3900
        return reply.ttft_ms

    report("First token of the turn that grows", interleaved(5, lambda _: turn(None), lambda _: turn(8192)), "ms")
    grown, fixed = ([each.logprob for token in reply.tokens for each in token.top] for reply in replies.values())
    print(f"| Largest difference in a log-probability | {max(abs(a - b) for a, b in zip(grown, fixed, strict=True))} |")


def through_the_tap(results):
    """An agent's session, in which each turn adds a call and one of these results. Prints what it leaves on disk."""
    finished, messages = Queue(), [{"role": "system", "content": words(500, 0)}]
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": f"tool{n}", "parameters": parameters}} for n in range(30)]
    with mock() as server, Tap(Settings(url=server.url), 0, listener=finished.put) as tap:
        for number, result in enumerate(results):
            call = {"id": f"c{number}", "type": "function", "function": {"name": "tool0", "arguments": "{}"}}
            messages += [{"role": "assistant", "tool_calls": [call]}, *result]
            body = {"model": "mock", "stream": True, "max_tokens": 20, "tools": tools}
            data = json.dumps(body | {"messages": [*messages, {"role": "user", "content": "Go on."}]})
            httpx.post(f"{tap.url}/v1/chat/completions", content=data, trust_env=False)
            assert finished.get().outcome == "length"  # recorded, and clean
    size = sum(file.stat().st_size for file in paths.traces_dir().rglob("*") if file.is_file())
    kept = f"{len(traces.stored())} kept, in {size / 1e6:.0f} MB"
    print(f"| {number + 1} turns that grow to {len(data) / 1e3:,.0f} KB | {kept} |", flush=True)


def listing(*flags):
    began = time.perf_counter()
    subprocess.run([TOKENGLASS, "trace", "list", *flags], check=True, capture_output=True)
    return time.perf_counter() - began


def session(_):
    through_the_tap([{"role": "tool", "tool_call_id": f"c{n}", "content": words(240, n)}] for n in range(TURNS))
    pairs = interleaved(5, lambda _: listing("--finding", "any"), lambda _: listing())
    report("`trace list --finding any` against a plain list", pairs, "s")


def screenshots(_):
    def shown(seed):
        Image.frombytes("RGB", (250, 200), random.Random(seed).randbytes(150_000)).save(data := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    through_the_tap(map(shown, range(60)))


def validation(_):
    """A reply against a union of six kinds of node that nest."""
    children = {"type": "array", "items": {"$ref": "#"}}
    nodes = [{"type": "object", "properties": {"type": {"const": n}, "children": children}} for n in range(6)]

    def milliseconds(depth):
        text = '{"type": 5, "children": [' * depth + '"leaf"' + "]}" * depth
        began = time.perf_counter()
        assert Schemas().misfit(text, {"anyOf": [*nodes, {"type": "string"}]}) is None
        return (time.perf_counter() - began) * 1000

    pairs = interleaved(21, lambda _: milliseconds(20), lambda _: milliseconds(10))
    report("Validating depth 20 against depth 10", pairs, "ms")


PARTS = {part.__name__: part for part in (growth, session, screenshots, validation)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("-m", "--model", default=STARTER)
    arguments = parser.parse_args()
    gguf = str(resolve(arguments.model))
    print(HEAD)
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as os.environ["TOKENGLASS_HOME"]:
            PARTS[part](gguf)
