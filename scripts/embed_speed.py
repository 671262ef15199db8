"""Embedding speed against `Llama.embed`, and how time and memory grow with a document, as interleaved ratios."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tokenglass.engine.embedding import Embedder
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import EMBEDDER
from tokenglass.engine.system.machine import usable_cores

WORDS = """the a of and to in was with for on river engineer harbour quietly measured seventeen volcanoes library
remembered unusual temperature children across bridge morning because translated old network garden"""


def sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(5, 20))).capitalize() + "."


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} (from {min(values):.2f} to {max(values):.2f})"


def short_texts(model: str, options: argparse.Namespace) -> None:
    """Both models are loaded and warm. `Llama` has its defaults but for threads, and then flash attention too."""
    from llama_cpp import Llama

    rng, threads = random.Random(0), options.threads
    texts = [sentence(rng) for _ in range(options.texts)]
    shared = {"embedding": True, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    peers = {"Llama.embed": Llama(model, **shared), "with flash_attn": Llama(model, flash_attn=True, **shared)}
    with Embedder(model=model, threads=threads) as embedder:
        runs = {"Tokenglass": embedder.embed}
        runs |= {name: lambda texts, peer=peer: peer.embed(texts, normalize=True) for name, peer in peers.items()}
        ours, theirs, _ = (np.array(run(texts[:20])) for run in runs.values())
        worker = psutil.Process(embedder.engine.pid)

        def clock() -> float:
            return time.process_time() + sum(worker.cpu_times()[:2]) if options.cpu else time.perf_counter()

        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for turn in range(options.rounds):
            for name in list(runs)[:: -1 if turn % 2 else 1]:
                began = clock()
                runs[name](texts)
                seconds[name].append(clock() - began)
    print(f"{len(texts)} short texts; least cosine with Llama.embed {(ours * theirs).sum(1).min():.5f}")
    for name, taken in seconds.items():
        ratios = [peer / own for peer, own in zip(taken, seconds["Tokenglass"], strict=True)]
        against = f"; Tokenglass's speed over this: {spread(ratios)}" if name in peers else ""
        print(f"  {name}: {len(texts) / statistics.median(taken):.0f} texts/s{against}")


def command(model: str, file: Path, options: argparse.Namespace) -> tuple[float, float]:
    """Seconds, and peak MiB of the larger process, for one `tokenglass embed`."""
    program = Path(sys.executable).with_name("tokenglass")
    began = time.perf_counter()
    arguments = [program, "embed", file, "-m", model, "-t", str(options.threads), "--no-trace"]
    child = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"tokenglass embed failed on {file.name}")
    seconds = usage.ru_utime + usage.ru_stime if options.cpu else time.perf_counter() - began
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def long_texts(model: str, options: argparse.Namespace) -> None:
    rng, sizes = random.Random(1), (20, options.kb * 1000, options.kb * 10_000)
    text = " ".join(sentence(rng) for _ in range(sizes[-1] // 20))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{size}.txt") for size in sizes]
        for file, size in zip(files, sizes, strict=True):
            file.write_text(text[:size])
        rounds = [[command(model, file, options) for file in files] for _ in range(options.long_rounds)]
    for name, runs in zip(
        ("start-up", *(f"{s // 1000} KB" for s in sizes[1:])), zip(*rounds, strict=True), strict=True
    ):
        seconds, peak = np.median(runs, axis=0)
        print(f"{name}: {seconds:.1f} s, peak {peak:.0f} MiB")
    times = [(large[0] - idle[0]) / (small[0] - idle[0]) for idle, small, large in rounds]
    peaks = [large[1] / small[1] for _, small, large in rounds]
    print(f"  Ten times the text: time x {spread(times)} without start-up, peak memory x {spread(peaks)}")


def main() -> None:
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
    long_texts(model, options)  # first: a child's peak counts from the size of its parent
    short_texts(model, options)


if __name__ == "__main__":
    main()
