"""CPU time of scan, trace loading and conversation loading at a usual size and at ten times that, interleaved."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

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


def scan(size):
    text = (Path(os.__file__).parent / "pydoc_data" / "topics.py").read_text(encoding="utf-8")
    text = (text * (1 + size // len(text)))[:size]
    return lambda: scan_text(text)


def trace(size):
    model = tiny.write(Path(os.environ["TOKENGLASS_HOME"], "tiny.gguf"), context=size + 64)
    with Engine(model=str(model), threads=1, context=0, max_tokens=size, ignore_eos=True) as engine:
        path = record(engine, Recording(request=Request([Message("user", "hi")], engine.settings))).trace
    return lambda: traces.load(path)


def conversation(size):
    chat = Conversation()
    entries = [chat.add(Entry(("user", "assistant")[n % 2], PROSE[:600], chat.head)) for n in range(size)]
    Store().save(chat, *entries)
    return lambda: Store().load(chat.id).path


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TOKENGLASS_HOME"]:
        for make, size in ((scan, 100_000), (trace, 1000), (conversation, 500)):
            works = make(size), make(10 * size)
            pairs = [[seconds(work) for work in works] for _ in range(5)]
            small, large = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(b / a for a, b in pairs)
            print(f"{make.__name__}: {small:.3f} s at {size:,}, {large:.3f} s at {10 * size:,}; ratio {ratio:.1f}")
