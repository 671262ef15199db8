"""Measures the speed targets as ratios of interleaved pairs, and prints them as Markdown.

    python scripts/speed.py [--pairs N] [-m MODEL] [PART ...]

The parts are the functions in PARTS. Run it on an idle machine. `tui` needs tmux, and `peers` needs llama-bench and
llama-server on PATH. The two drafters run only when they are named.
"""

import argparse
import compileall
import json
import os
import pty
import shlex
import socket
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import llama_cpp
import numpy as np
from pairs import HEAD, interleaved, report

from tokenglass.diagnostics import traces
from tokenglass.diagnostics.bench import scenario
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Engine, Message, Request, Settings, connect
from tokenglass.engine.job import JobModule
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.native import lib  # (this also keeps llama.cpp's log off the screen)
from tokenglass.engine.system.machine import usable_cores

TOKENGLASS = str(Path(sys.executable).with_name("tokenglass"))
STORY = "Write a long story about a lighthouse keeper."
PROSE_PROMPTS = [STORY, "Explain how vaccines work.", "Give me advice on learning the piano.", "Describe Rome."]
TOKENS = 96


class Bare:
    """The limit: llama_decode in a loop, with llama.cpp's defaults and no sampler, text or record."""

    def __init__(self, path):
        self.model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 4096, usable_cores(), usable_cores()
        self.context = llama_cpp.llama_init_from_model(self.model, params)

    def _decode(self, tokens):
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))) == 0
        llama_cpp.llama_synchronize(self.context)

    def sampling(self, count):
        """The mean time that llama.cpp's default chain takes to draw a token, in ms."""
        chain, spent, token = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params()), 0, 1
        for name, *values in (("top_k", 40), ("top_p", 0.95, 1), ("min_p", 0.05, 1), ("temp", 0.8), ("dist", 1)):
            llama_cpp.llama_sampler_chain_add(chain, getattr(llama_cpp, f"llama_sampler_init_{name}")(*values))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        for _ in range(count):
            self._decode([token])
            start = time.perf_counter()
            token = llama_cpp.llama_sampler_sample(chain, self.context, -1)
            spent += time.perf_counter() - start
        return 1000 * spent / count

    def rates(self, prompt, reply=()):
        """Prefill and decode tokens per second, on the very tokens that Tokenglass ran."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        start = time.perf_counter()
        self._decode(prompt)
        middle = time.perf_counter()
        for token in reply[:-1]:
            self._decode([token])
        return len(prompt) / (middle - start), (len(reply) - 1) / (time.perf_counter() - middle)


def run(model, prompt, *flags):
    """The real command, streaming to a pipe with its trace and detectors on. The trace has the figures."""
    command = [TOKENGLASS, "run", "-m", model, "--seed", "1", *map(str, flags), prompt]
    subprocess.run(command, capture_output=True, check=True)
    return traces.load(traces.find(None))


def decode(model, pairs):
    bare, flags = Bare(model), ("-n", TOKENS, "--ignore-eos", "--draft", "off")
    reply = run(model, STORY, *flags)
    ours, limit = (
        lambda _: run(model, STORY, *flags).tokens_per_second,
        lambda _: bare.rates(reply.prompt.ids, reply.ids)[1],
    )
    report("Decode in `run`, recording on", interleaved(pairs, ours, limit))


def prefill(model, pairs):
    bare, text = Bare(model), scenario.words(380)
    ids = run(model, text, "-n", 1).prompt.ids
    ours = lambda _: len(ids) / run(model, text, "-n", 1).ttft_ms * 1000
    report("Prefill, from request to first token", interleaved(pairs, ours, lambda _: bare.rates(ids)[0]))


def draft(model, pairs):
    bare, code = Bare(model), scenario.load("code-edit").turn[0].text
    edit = run(model, code, "-n", 200, "--temp", 0)
    ours = lambda _: run(model, code, "-n", 200, "--temp", 0).tokens_per_second
    limit = lambda _: bare.rates(edit.prompt.ids, edit.ids)[1]
    report("A code edit that repeats its context", interleaved(max(3, pairs // 3), ours, limit))


def prose(model, pairs):
    def rate(mode):
        values = {"draft": mode, "max_tokens": 160}
        return lambda n: engine.chat(PROSE_PROMPTS[n % len(PROSE_PROMPTS)], seed=n, **values).tokens_per_second

    with Engine(model=model) as engine:
        report("Free prose, drafting on against off", interleaved(pairs, rate("lookup"), rate("off")))


def between_calls(_):
    """A job for the worker: the mean ms between llama_decode calls since it last ran, with and without `send`."""
    from tokenglass.engine.worker.generation import _Generation

    def timed(function, edges):
        def call(*arguments, **options):
            edges.append(time.perf_counter())
            result = function(*arguments, **options)
            edges.append(time.perf_counter())
            return result

        return call

    if not hasattr(between_calls, "edges"):
        between_calls.edges = calls, sends = [], []
        lib.llama.llama_decode, _Generation.send = timed(lib.llama.llama_decode, calls), timed(_Generation.send, sends)
    calls, sends = between_calls.edges
    gaps, sending = np.diff(calls)[5::2], np.diff(sends)[8::2]
    calls.clear(), sends.clear()
    return (1000 * gaps.mean(), 1000 * (gaps.mean() - sending.mean())) if len(gaps) else None


def overhead(_, pairs):
    """Time per token outside llama_decode, on tiny models, against llama.cpp's default sampler chain."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    from support import tiny

    for size in (49152, 151936, 262144):
        model = str(tiny.write(Path(os.environ["TOKENGLASS_HOME"], f"{size}.gguf"), vocabulary=size))
        bare, values = Bare(model), {"max_tokens": 300, "ignore_eos": True, "draft": "off", "stop_loops": False}

        def ours(_):
            engine.call(JobModule("speed").between_calls)
            record(engine, Recording(request=Request([Message("user", STORY)], engine.settings)))
            return engine.call(JobModule("speed").between_calls)

        with Engine(model=model, seed=1, **values) as engine:
            measured = interleaved(pairs, ours, lambda _: bare.sampling(300))
        for at, name in enumerate(("Outside `llama_decode`", "The part that a GPU waits for")):
            report(f"{name}, {size:,} tokens", [(times[at], chain) for times, chain in measured], "ms")


def resume(model, pairs):
    run(model, scenario.words(3400), "-n", 8, "-c", 8192, "--save")
    first = lambda *flags: run(model, "Go on.", "-n", 2, "-c", 8192, "--continue", *flags)
    measured = interleaved(
        max(3, pairs // 5), lambda _: first().ttft_ms, lambda _: first("--resume-limit-mb", 0).ttft_ms
    )
    report(f"First token on reopening {first().prompt_tokens:,} tokens, against a prefill", measured, "ms")


def drafting(plain, drafted, pairs):
    """The pairs of speeds, and how many pairs of greedy replies are the same."""
    prompts = ["Write a Python function that merges two sorted lists.", *PROSE_PROMPTS]
    ask = lambda backend: lambda n: backend.chat(prompts[n % len(prompts)], temperature=0, max_tokens=64)
    replies = interleaved(pairs, ask(drafted), ask(plain))
    return [(a.tokens_per_second, b.tokens_per_second) for a, b in replies], sum(a.text == b.text for a, b in replies)


def drafter(model, pairs):
    """With the starter as the draft model, so -m should be a larger SmolLM2."""
    with Engine(model=model, draft="off") as plain, Engine(model=model, model_draft=SMALL, draft="off") as drafted:
        speeds, same = drafting(plain, drafted, pairs)
    report(f"`-md` against no draft; {same} replies are the same", speeds)


def their_drafter(model, pairs):
    with (
        llama_server(model) as url,
        llama_server(model, "-md", SMALL, "--spec-type", "draft-simple") as other,
        connect(Settings(url=url)) as plain,
        connect(Settings(url=other)) as drafted,
    ):
        speeds, same = drafting(plain, drafted, pairs)
    report(f"llama-server's `-md` against its no draft; {same} replies are the same", speeds)


def turns(model, _):
    with Engine(model=model, max_tokens=24, seed=1) as engine:
        messages, known = [], 0
        for turn in range(20):
            messages.append(Message("user", f"Tell me fact number {turn} about the sea."))
            reply = engine.chat(messages)
            messages.append(Message("assistant", reply.text))
            new, known = reply.prompt_tokens - known, reply.kv_used
    prefilled = reply.prompt_tokens - reply.cached_tokens
    report(f"Prefilled at turn 20 against new, of {reply.prompt_tokens}", [(prefilled, new)], "tokens")


def tui(model, pairs):
    """The whole app in tmux at 160x48, with a client attached so that tmux draws too."""
    bare, tmux = Bare(model), ["tmux", "-L", f"speed{os.getpid()}"]
    chat = [TOKENGLASS, "-m", model, "--seed", "1", "-n", str(TOKENS), "--ignore-eos", "--draft", "off"]
    subprocess.run([*tmux, "new", "-d", "-x", "160", "-y", "48", shlex.join(chat)], check=True)
    attach = ["sh", "-c", f"stty cols 160 rows 49; {shlex.join([*tmux, 'attach'])}"]
    viewer = f"import pty; pty.spawn({attach!r})"
    terminal = {"TERM": "xterm-256color"}
    client = subprocess.Popen(
        [sys.executable, "-c", viewer], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=os.environ | terminal
    )

    def ask(_):
        before = traces.stored()[:1]
        for line in ("/clear", STORY):
            subprocess.run([*tmux, "send-keys", "-l", line, ";", "send-keys", "Enter"], check=True)
            time.sleep(0.5)
        while traces.stored()[:1] == before or b'"type":"done"' not in traces.stored()[0].read_bytes()[-4000:]:
            time.sleep(1)
        return traces.load(traces.find(None))

    try:
        time.sleep(8)
        reply = ask(0)
        limit = lambda _: bare.rates(reply.prompt.ids, reply.ids)[1]
        report("Decode in the full TUI", interleaved(pairs, lambda n: ask(n).tokens_per_second, limit))
    finally:
        subprocess.run([*tmux, "kill-server"])
        client.kill()


def seconds_until(command, text):
    """From starting a command on a terminal until it has printed `text`."""
    parent, child = pty.openpty()
    termios.tcsetwinsize(child, (48, 160))
    start, seen = time.perf_counter(), b""
    with subprocess.Popen(
        command, stdin=child, stdout=child, stderr=child, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(child)
        while text not in seen:
            seen += os.read(parent, 65536)
        elapsed = time.perf_counter() - start
        process.kill()
    os.close(parent)
    time.sleep(0.3)  # its worker must be gone before the other side starts
    return elapsed


def startup(model, pairs):
    for package in ("cli", "tui", "diagnostics", "engine", "configs"):  # as pip does, and did for the other side
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    typer = "import typer\napp = typer.Typer()\napp.command()(lambda: None)\napp()"
    textual = "from textual.app import App\nfrom textual.widgets import Static\n"
    textual += "class Empty(App):\n def compose(self): yield Static('Ready')\nEmpty().run()"
    cases = {
        "`--help` against an empty Typer app": (["--help"], b"rpc-serve", [typer, "--help"], b"exit"),
        "First frame against an empty Textual app": ([], b"KV", [textual], b"Ready"),
        "The same with `-m FILE`": (["-m", model], b"KV", [textual], b"Ready"),
    }
    for name, (ours, shown, empty, expected) in cases.items():
        first = lambda _: seconds_until([TOKENGLASS, *ours], shown)
        second = lambda _: seconds_until([sys.executable, "-c", *empty], expected)
        report(name, interleaved(pairs, first, second), "s")


@contextmanager
def llama_server(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        "llama-server",
        "-m",
        model,
        "-c",
        "4096",
        "-t",
        str(usable_cores()),
        "--port",
        str(port),
        "--poll",
        "0",
        *flags,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def peers(model, pairs):
    bare, pairs = Bare(model), max(3, pairs // 3)
    reply = run(model, STORY, "-n", TOKENS, "--ignore-eos", "--draft", "off")

    def limit(_):
        return bare.rates(reply.prompt.ids, reply.ids)[1]

    def high_level(llama, **options):
        chunks = llama.create_chat_completion(
            [{"role": "user", "content": STORY}], max_tokens=TOKENS, seed=1, stream=True, **options
        )
        times = [time.perf_counter() for chunk in chunks if chunk["choices"][0]["delta"].get("content")]
        return (len(times) - 1) / (times[-1] - times[0])

    for name, logprobs in (("", {}), (" with logprobs", {"logprobs": True, "top_logprobs": 10})):
        llama = llama_cpp.Llama(model, n_ctx=4096, n_threads=usable_cores(), logits_all=bool(logprobs), verbose=False)
        measured = interleaved(pairs, lambda _: high_level(llama, **logprobs), limit)
        report(f"`Llama.create_chat_completion`{name}", measured)

    def llama_bench(_):
        flags = ["-t", str(usable_cores()), "-p", "0", "-n", str(TOKENS), "-d", str(reply.prompt_tokens), "-r", "1"]
        printed = subprocess.run(["llama-bench", "-m", model, *flags, "-o", "json"], capture_output=True, check=True)
        return json.loads(printed.stdout)[0]["avg_ts"]

    report("llama-bench", interleaved(pairs, llama_bench, limit))
    with llama_server(model) as url, connect(reply.request.settings.changed(url=url, model=None)) as endpoint:
        report("llama-server", interleaved(pairs, lambda _: endpoint.chat(STORY).tokens_per_second, limit))


PARTS = {
    part.__name__: part
    for part in (decode, tui, prefill, overhead, resume, draft, prose, turns, startup, peers, drafter, their_drafter)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("-m", "--model", default=STARTER)
    parser.add_argument("--pairs", type=int, default=15)
    arguments = parser.parse_args()
    gguf, SMALL = str(resolve(arguments.model)), str(resolve(STARTER))
    print(HEAD)
    with tempfile.TemporaryDirectory() as os.environ["TOKENGLASS_HOME"]:
        for part in arguments.parts or [*PARTS][:-2]:
            PARTS[part](gguf, arguments.pairs)
