"""Measures embedding speed against `Llama.embed`, and how time and memory grow with a document, as ratios."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from pairs import TOKENGLASS

from tokenglass.engine.embedding import Embedder
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import EMBEDDER
from tokenglass.engine.system.machine import usable_cores

WORDS = """the a of and to in was with for on river engineer harbour quietly measured seventeen volcanoes library
remembered unusual temperature children across bridge morning because translated old network garden"""
WARM_UP_TEXTS = 20
START_UP_BYTES = 20  # a document so short that its time is the command's start-up
MIN_SENTENCE_BYTES = 20  # a low estimate of a sentence's mean length, so that the text comes out long enough
MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10  # macOS counts bytes, and Linux KiB


class Cost(NamedTuple):
    """What one `tokenglass embed` took."""

    seconds: float
    peak_mib: float  # of the larger process


def sentence(rng):
    words = rng.choices(WORDS.split(), k=rng.randint(5, 20))
    return " ".join(words).capitalize() + "."


def spread(values):
    return f"{statistics.median(values):.2f} (from {min(values):.2f} to {max(values):.2f})"


def load_peers(model, threads):
    """Returns `Llama.embed` by name: with its defaults but for threads, and then with flash attention too."""
    from llama_cpp import Llama

    settings = {"embedding": True, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    default = Llama(model, **settings)
    flash = Llama(model, flash_attn=True, **settings)
    return {
        "Llama.embed": partial(default.embed, normalize=True),
        "with flash_attn": partial(flash.embed, normalize=True),
    }


def cpu_seconds(worker):
    """The CPU time of this process and of Tokenglass's worker."""
    worker_times = worker.cpu_times()
    return time.process_time() + worker_times.user + worker_times.system


def time_rounds(contenders, texts, rounds, clock):
    """Returns each contender's seconds in each round. Every other round goes in the reverse order."""
    seconds = {name: [] for name in contenders}
    names = list(contenders)
    for _ in range(rounds):
        for name in names:
            start = clock()
            contenders[name](texts)
            seconds[name].append(clock() - start)
        names.reverse()
    return seconds


def short_texts(model, options):
    """Times many short texts in Tokenglass and in `Llama.embed`, with every model loaded and warm."""
    rng = random.Random(0)
    texts = [sentence(rng) for _ in range(options.texts)]
    peers = load_peers(model, options.threads)
    with Embedder(model=model, threads=options.threads) as embedder:
        contenders = {"Tokenglass": embedder.embed, **peers}
        vectors = {name: np.array(embed(texts[:WARM_UP_TEXTS])) for name, embed in contenders.items()}
        worker = psutil.Process(embedder.engine.pid)
        clock = partial(cpu_seconds, worker) if options.cpu else time.perf_counter
        seconds = time_rounds(contenders, texts, options.rounds, clock)

    cosines = (vectors["Tokenglass"] * vectors["Llama.embed"]).sum(axis=1)
    print(f"{len(texts)} short texts; least cosine with Llama.embed {cosines.min():.5f}")
    for name, durations in seconds.items():
        line = f"  {name}: {len(texts) / statistics.median(durations):.0f} texts/s"
        if name in peers:
            ratios = [theirs / ours for theirs, ours in zip(durations, seconds["Tokenglass"], strict=True)]
            line += f"; Tokenglass's speed over this: {spread(ratios)}"
        print(line)


def embed_file(model, file, options):
    """Runs `tokenglass embed` on a file, and returns its Cost."""
    command = [TOKENGLASS, "embed", file, "-m", model, "-t", str(options.threads), "--no-trace"]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    wall_seconds = time.perf_counter() - start
    if status:
        sys.exit(f"tokenglass embed failed on {file.name}")
    seconds = usage.ru_utime + usage.ru_stime if options.cpu else wall_seconds
    return Cost(seconds, usage.ru_maxrss / MAXRSS_PER_MIB)


def print_median_cost(name, costs):
    seconds, peak_mib = np.median(costs, axis=0)
    print(f"{name}: {seconds:.1f} s, peak {peak_mib:.0f} MiB")


def long_texts(model, options):
    """Measures the command's time and memory on next to no text, on a document, and on one ten times as long."""
    small_bytes = options.kb * 1000
    large_bytes = 10 * small_bytes
    rng = random.Random(1)
    text = " ".join(sentence(rng) for _ in range(large_bytes // MIN_SENTENCE_BYTES))

    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        files = []
        for size in (START_UP_BYTES, small_bytes, large_bytes):
            file = Path(folder, f"{size}.txt")
            file.write_text(text[:size])
            files.append(file)
        for _ in range(options.long_rounds):
            rounds.append([embed_file(model, file, options) for file in files])

    start_up_costs, small_costs, large_costs = zip(*rounds, strict=True)
    print_median_cost("start-up", start_up_costs)
    print_median_cost(f"{small_bytes // 1000} KB", small_costs)
    print_median_cost(f"{large_bytes // 1000} KB", large_costs)

    time_ratios = []
    peak_ratios = []
    for start_up, small, large in rounds:
        time_ratios.append((large.seconds - start_up.seconds) / (small.seconds - start_up.seconds))
        peak_ratios.append(large.peak_mib / small.peak_mib)
    print(f"  Ten times the text: time x {spread(time_ratios)} without start-up, peak memory x {spread(peak_ratios)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=EMBEDDER, help="a model that declares its pooling")
    parser.add_argument("-t", "--threads", type=int, default=usable_cores())
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kb", type=int, default=100, help="the smaller document; the other is ten times as long")
    parser.add_argument("--long-rounds", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="use CPU time, for a busy machine")
    options = parser.parse_args()
    model = str(resolve(options.model))
    print(f"{Path(model).name}, {options.threads} threads, {'CPU' if options.cpu else 'wall'} time")
    long_texts(model, options)  # this goes first, since a child's peak memory counts from the size of its parent
    short_texts(model, options)


if __name__ == "__main__":
    main()
