"""Measures what a long conversation costs, and prints Markdown.

    python scripts/long_sessions.py [-m MODEL] [PART ...]

`growth` needs a model that was trained on more than 4,096 tokens. `session` and `screenshots` go through the tap.
"""

import base64
import io
import json
import random
import subprocess
import time
from queue import Queue

import httpx
from pairs import TABLE_HEAD, TOKENGLASS, interleaved, parts_parser, report, temporary_home
from PIL import Image
from serving import mock

from tokenglass.configs import paths
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine, Message, Settings
from tokenglass.engine.models.sources.locate import resolve

TURNS = 300
SCREENSHOTS = 60
SCREENSHOT_SIZE = (250, 200)
TOOL_COUNT = 30
GROWN_CONTEXT = 8192
FIRST_PROMPT_TOKENS = 4000  # just under the 4,096 at which a context grows


def words(count, seed):
    return " ".join(random.Random(seed).choices(PROSE.split(), k=count))


def first_prompt(engine):
    """Returns a text of a little under FIRST_PROMPT_TOKENS."""
    for word_count in range(3800, 0, -20):
        text = words(word_count, seed=0)
        if engine.count(text) < FIRST_PROMPT_TOKENS:
            return text
    raise AssertionError("no text was short enough")


def second_turn(model, context):
    """Fills the cache with one turn, and returns the reply to the next, which takes it past 4,096 tokens."""
    with Engine(model=model, context=context, max_tokens=8, temperature=0) as engine:
        messages = [Message("user", first_prompt(engine))]
        first_reply = engine.chat(messages)
        messages.append(Message("assistant", first_reply.text))
        messages.append(Message("user", words(100, seed=1)))
        reply = engine.chat(messages)
    assert reply.loaded.context == GROWN_CONTEXT
    assert reply.cached_tokens > 3900
    return reply


def top_logprobs(reply):
    logprobs = []
    for token in reply.tokens:
        logprobs += [alternative.logprob for alternative in token.top]
    return logprobs


def growth(model):
    """Times the turn that takes a cache of about 4,000 tokens past 4,096, against the same turn under -c 8192."""
    replies = interleaved(
        5,
        lambda _: second_turn(model, context=None),
        lambda _: second_turn(model, context=GROWN_CONTEXT),
    )
    report("First token of the turn that grows", [(grown.ttft_ms, fixed.ttft_ms) for grown, fixed in replies], "ms")

    grown, fixed = replies[-1]
    differences = [abs(a - b) for a, b in zip(top_logprobs(grown), top_logprobs(fixed), strict=True)]
    print(f"| Largest difference in a log-probability | {max(differences)} |")


def declare_tool(number):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"tool{number}", "parameters": parameters}}


def call_message(number):
    call = {"id": f"c{number}", "type": "function", "function": {"name": "tool0", "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}


def run_agent_through_tap(results):
    """Runs an agent's session, in which each turn adds a call and one of these results, and prints its size on disk."""
    exchanges = Queue()
    messages = [{"role": "system", "content": words(500, seed=0)}]
    tools = [declare_tool(number) for number in range(TOOL_COUNT)]
    with mock() as server, Tap(Settings(url=server.url), port=0, listener=exchanges.put) as tap:
        for number, result in enumerate(results):
            messages += [call_message(number), result]
            body = {
                "model": "mock",
                "stream": True,
                "max_tokens": 20,
                "tools": tools,
                "messages": [*messages, {"role": "user", "content": "Go on."}],
            }
            request = json.dumps(body)
            httpx.post(f"{tap.url}/v1/chat/completions", content=request, trust_env=False)
            exchange = exchanges.get()
            assert exchange.outcome == "length"  # so it was recorded, and is clean

    disk_bytes = sum(file.stat().st_size for file in paths.traces_dir().rglob("*") if file.is_file())
    on_disk = f"{len(traces.stored())} kept, in {disk_bytes / 1e6:.0f} MB"
    print(f"| {len(results)} turns that grow to {len(request) / 1e3:,.0f} KB | {on_disk} |", flush=True)


def seconds_to_list(*flags):
    start = time.perf_counter()
    subprocess.run([TOKENGLASS, "trace", "list", *flags], check=True, capture_output=True)
    return time.perf_counter() - start


def tool_result(number):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": words(240, seed=number)}


def session(_model):
    """Measures the traces of a long session of tool calls, and the time to search them."""
    run_agent_through_tap([tool_result(number) for number in range(TURNS)])
    pairs = interleaved(5, lambda _: seconds_to_list("--finding", "any"), lambda _: seconds_to_list())
    report("`trace list --finding any` against a plain list", pairs, "s")


def screenshot_message(seed):
    """A user's message with a PNG of random pixels."""
    width, height = SCREENSHOT_SIZE
    pixels = random.Random(seed).randbytes(width * height * 3)
    png = io.BytesIO()
    Image.frombytes("RGB", SCREENSHOT_SIZE, pixels).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def screenshots(_model):
    """Measures the traces of a session in which each turn adds an image."""
    run_agent_through_tap([screenshot_message(seed) for seed in range(SCREENSHOTS)])


def validation(_model):
    """Times the validation of a reply against a union of six kinds of node that nest."""
    children = {"type": "array", "items": {"$ref": "#"}}
    nodes = [{"type": "object", "properties": {"type": {"const": kind}, "children": children}} for kind in range(6)]
    schema = {"anyOf": [*nodes, {"type": "string"}]}

    def milliseconds(depth):
        text = '{"type": 5, "children": [' * depth + '"leaf"' + "]}" * depth
        start = time.perf_counter()
        assert SchemaChecker().misfit(text, schema) is None
        return (time.perf_counter() - start) * 1000

    pairs = interleaved(21, lambda _: milliseconds(depth=20), lambda _: milliseconds(depth=10))
    report("Validating depth 20 against depth 10", pairs, "ms")


PARTS = {part.__name__: part for part in (growth, session, screenshots, validation)}


def main():
    arguments = parts_parser(__doc__, PARTS).parse_args()
    model = str(resolve(arguments.model))
    print(TABLE_HEAD)
    for name in arguments.parts or PARTS:
        with temporary_home():
            PARTS[name](model)


if __name__ == "__main__":
    main()
