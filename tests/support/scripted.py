"""An engine whose replies are written beforehand, for testing the screens without a model."""

import re
import threading

from tokenglass.engine import Engine
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Alternative, Batch, Done, Loaded, Memory, Offload, Prompt, Reading, Token
from tokenglass.engine.text.preview import Preview, Span

PAUSE = object()  # the script waits here until it is released or cancelled
HANG = object()  # only a kill ends this wait


class Scripted(Engine):
    """A reply is a text, or a list of texts, events, exceptions, PAUSE and HANG. A word is a token."""

    pid = 2**22 + 1  # above any real one

    def __init__(self):
        super().__init__()
        self.replies, self.requests, self.loads, self.resets = [], [], [], 0
        self.vocabulary = {}
        self.paused, self._go = threading.Event(), threading.Event()
        self._cancelled = self._killed = False
        self.load_error = None
        self.loaded = Loaded("Script", "script.gguf", fingerprint="f1", quantisation="Q8_0", context=2048, threads=2)
        self.loaded.kv_bytes, self.loaded.watch, self.loaded.special_tokens = 45 << 20, "embeddings", ["<|eot|>"]
        self.loaded.enders = self.loaded.special_tokens
        self.loaded.offload = Offload(2, 2, 4, ["CPU", "CPU", "RPC0", "RPC0"])
        self.loaded.memory = [Memory("CPU", 60 << 20, 20 << 20, 8 << 20), Memory("RPC0", 70 << 20, 25 << 20, 9 << 20)]

    def id(self, text):
        return self.vocabulary.setdefault(text, len(self.vocabulary))

    def token(self, text, time, piece=None):
        top = [
            Alternative(self.id(piece or text), piece or text, -0.4, 0.8),
            Alternative(self.id(" other"), " other", -1.6, 0.2, "penalties"),
            Alternative(self.id("<|eot|>"), "<|eot|>", -4.0, 0.0, "top_p"),
        ]
        piece = piece or text
        return Token(
            self.id(piece), piece.replace(" ", "Ġ"), piece.encode().hex(), text, time, "", "", False, -0.4, 1, top
        )

    def load(self, listener=None, settings=None):
        self.loads.append(settings)
        if error := self.load_error:
            self.load_error = None
            raise error
        return self.loaded

    def generate(self, request):
        self.requests.append(request)
        self._cancelled = self._killed = False
        script = self.replies.pop(0) if self.replies else "Fine."
        if isinstance(script, Exception):
            raise script
        script = [script] if isinstance(script, str) else list(script)
        spelling = list(self.vocabulary)
        prefix = "".join(spelling[each] for each in request.prefix_ids) or request.prefix
        yield self.loaded
        prompt = script.pop(0) if script and isinstance(script[0], Prompt) else Prompt(1, 7, "p", list(range(40)), 30)
        prompt.prefix = prefix
        yield prompt
        yield Batch(
            1, "prefill", 30, list(range(10)), 90, 40, [Reading("embeddings", "embd", [10, 576], 9.5, "ab12", True)]
        )
        count = 0
        for item in script:
            if isinstance(item, Exception):
                raise item
            if item is PAUSE or item is HANG:
                self._wait(item is HANG)
                if self._cancelled:
                    yield Done("cancelled", 0, kv_used=40 + count)
                    return
            elif isinstance(item, str):
                for word in re.findall(r" ?\S+|\s", item):
                    yield self.token(word, 100 + 20 * count)
                    count += 1
            else:
                yield item
                if isinstance(item, Done):
                    return
        yield self.token("", 100 + 20 * count, "<|eot|>")
        yield Done("stop", 0, kv_used=40 + count, prefill_ms=80)

    def _wait(self, stuck):
        self._stuck = stuck
        self.paused.set()
        if stuck or not self._cancelled:
            assert self._go.wait(60)
        self._go.clear()
        self.paused.clear()
        if self._killed:
            raise Interrupted

    def release(self):
        self._go.set()

    def cancel(self):
        self._cancelled = True
        if self.paused.is_set() and not self._stuck:
            self.release()

    def kill(self):
        self._killed = True
        self.release()

    def reset(self):
        self.resets += 1

    def count(self, text, settings=None):
        return len(text.split())

    def preview(self, request):
        spans = [Span("<|start|>", True, True), Span("old\n", False, True), Span("<|eot|>", True, False)]
        words = sum(self.count(message.content) for message in request.messages)
        return Preview([*spans, Span(request.messages[-1].content, False, False)], 10 + words, 4, 0, 2048)

    def device_memory(self):
        return {"RPC0": (3 << 30, 8 << 30)}
