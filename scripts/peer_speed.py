"""Measures other programs over llama.cpp against the bare loop."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import partial

import httpx
import llama_cpp
from bare_loop import BareLoop
from story import MIN_PAIRS, STORY, STORY_FLAGS, TOKENS, report_against_bare_loop, run

from tokenglass.engine import connect
from tokenglass.engine.system.machine import usable_cores


def is_healthy(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.HTTPError:
        return False


@contextmanager
def llama_server(model, *flags):
    """Runs llama-server on a free port, and yields its URL once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "-m", model, "-c", "4096", "-t", str(usable_cores())]
    command += ["--port", str(port), "--poll", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_healthy(url):
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def chat_completion_rate(llama, **settings):
    """The decode rate of llama-cpp-python's high-level API on the story."""
    messages = [{"role": "user", "content": STORY}]
    arrivals = []
    for chunk in llama.create_chat_completion(messages, max_tokens=TOKENS, seed=1, stream=True, **settings):
        if chunk["choices"][0]["delta"].get("content"):
            arrivals.append(time.perf_counter())
    return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def llama_bench_rate(model, depth):
    """The decode rate that llama-bench measures with `depth` tokens already in the cache."""
    flags = ["-t", str(usable_cores()), "-p", "0", "-n", str(TOKENS), "-d", str(depth), "-r", "1", "-o", "json"]
    result = subprocess.run(["llama-bench", "-m", model, *flags], capture_output=True, check=True)
    return json.loads(result.stdout)[0]["avg_ts"]


def peers(options):
    """Measures decoding in other programs over llama.cpp against the bare loop."""
    model = options.model
    bare = BareLoop(model)
    reply = run(model, STORY, *STORY_FLAGS)

    def report_peer(name, rate):
        report_against_bare_loop(name, rate, bare, reply, pairs=max(MIN_PAIRS, options.pairs // 3))

    def load_llama(*, logits_all):
        return llama_cpp.Llama(model, n_ctx=4096, n_threads=usable_cores(), logits_all=logits_all, verbose=False)

    llama = load_llama(logits_all=False)
    report_peer("`Llama.create_chat_completion`", partial(chat_completion_rate, llama))

    llama = load_llama(logits_all=True)
    rate_with_logprobs = partial(chat_completion_rate, llama, logprobs=True, top_logprobs=10)
    report_peer("`Llama.create_chat_completion` with logprobs", rate_with_logprobs)

    report_peer("llama-bench", partial(llama_bench_rate, model, depth=reply.prompt_tokens))

    with llama_server(model) as url, connect(reply.request.settings.changed(url=url, model=None)) as endpoint:
        report_peer("llama-server", lambda: endpoint.chat(STORY).tokens_per_second)
