"""Measures the CPU time of a scan, and of loading a trace and a conversation, at a usual size and at ten times that."""

import os
import statistics
import sys
import time
from pathlib import Path

from pairs import temporary_home

from tokenglass.diagnostics import traces
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny

PAIRS = 5


def scan(size):
    """Returns a function that scans `size` characters of Python's manual."""
    manual = (Path(os.__file__).parent / "pydoc_data" / "topics.py").read_text(encoding="utf-8")
    copies = 1 + size // len(manual)
    text = (manual * copies)[:size]
    return lambda: scan_text(text)


def trace(size):
    """Records a reply of `size` tokens, and returns a function that loads its trace."""
    model = tiny.write(Path(os.environ["TOKENGLASS_HOME"], "tiny.gguf"), context=size + 64)
    with Engine(model=str(model), threads=1, context=0, max_tokens=size, ignore_eos=True) as engine:
        request = Request([Message("user", "hi")], engine.settings)
        path = record(engine, Recording(request=request)).trace
    return lambda: traces.load(path)


def conversation(size):
    """Saves a conversation of `size` messages, and returns a function that loads it."""
    chat = Conversation()
    entries = []
    for number in range(size):
        role = "assistant" if number % 2 else "user"
        entry = chat.add(Entry(role, PROSE[:600], chat.head))
        entries.append(entry)
    Store().save(chat, *entries)
    return lambda: Store().load(chat.id).path


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def compare_sizes(prepare, size):
    """Times the work that `prepare` returns for `size` and for ten times that, in turns, and prints the medians."""
    large_size = 10 * size
    small_work = prepare(size)
    large_work = prepare(large_size)
    small_times = []
    large_times = []
    for _ in range(PAIRS):
        small_times.append(cpu_seconds(small_work))
        large_times.append(cpu_seconds(large_work))

    ratio = statistics.median(large / small for small, large in zip(small_times, large_times, strict=True))
    at_small = f"{statistics.median(small_times):.3f} s at {size:,}"
    at_large = f"{statistics.median(large_times):.3f} s at {large_size:,}"
    print(f"{prepare.__name__}: {at_small}, {at_large}; ratio {ratio:.1f}")


def main():
    with temporary_home():
        compare_sizes(scan, size=100_000)
        compare_sizes(trace, size=1000)
        compare_sizes(conversation, size=500)


if __name__ == "__main__":
    main()
