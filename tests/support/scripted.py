"""An engine whose replies are written beforehand, for testing the screens without a model."""

import re
import threading

from tokenglass.engine import Engine
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Alternative, Batch, Done, InputReading, Loaded, Memory, Offload, Prompt, Token
from tokenglass.engine.text.preview import Preview, Span

PAUSE = object()  # the script waits here until it is released or cancelled
HANG = object()  # only a kill ends this wait
END_TOKEN = "<|eot|>"
PROMPT_TOKENS = 40
CACHED_TOKENS = 30
FIRST_TOKEN_MS = 100
TOKEN_GAP_MS = 20
MIB = 1 << 20
GIB = 1 << 30
WORD = re.compile(r" ?\S+|\s")


def _loaded_model():
    """A model of four layers, half of them on a device."""
    return Loaded(
        "Script",
        "script.gguf",
        fingerprint="f1",
        quantisation="Q8_0",
        context=2048,
        threads=2,
        kv_bytes=45 * MIB,
        watch="embeddings",
        special_tokens=[END_TOKEN],
        enders=[END_TOKEN],
        offload=Offload(requested=2, layers=2, total=4, placement=["CPU", "CPU", "RPC0", "RPC0"]),
        memory=[Memory("CPU", 60 * MIB, 20 * MIB, 8 * MIB), Memory("RPC0", 70 * MIB, 25 * MIB, 9 * MIB)],
    )


def _default_prompt():
    return Prompt(request=1, seed=7, text="p", ids=list(range(PROMPT_TOKENS)), cached=CACHED_TOKENS)


def _prefill():
    """The batch that prefills what the default prompt does not find in the cache."""
    rows = PROMPT_TOKENS - CACHED_TOKENS
    reading = InputReading("embeddings", source="embd", shape=[rows, 576], norm=9.5, fingerprint="ab12", matches=True)
    return Batch(
        request=1,
        phase="prefill",
        start=CACHED_TOKENS,
        tokens=list(range(rows)),
        time=90,
        kv_used=PROMPT_TOKENS,
        readings=[reading],
    )


def _token_time(index):
    return FIRST_TOKEN_MS + TOKEN_GAP_MS * index


class Scripted(Engine):
    """Answers each request with the next of `replies`, and keeps the requests, loads and resets that it gets.

    A reply is a text, or a list of texts, events, exceptions, PAUSE and HANG. A word is a token.
    """

    pid = 2**22 + 1  # above any real one

    def __init__(self):
        super().__init__()
        self.replies = []
        self.requests = []
        self.loads = []
        self.resets = 0
        self.vocabulary = {}
        self.load_error = None  # the next load raises it
        self.loaded = _loaded_model()
        self.paused = threading.Event()
        self._released = threading.Event()
        self._hanging = False
        self._cancelled = False
        self._killed = False

    def id(self, text):
        """The id of a token. A new text joins the vocabulary."""
        return self.vocabulary.setdefault(text, len(self.vocabulary))

    def token(self, text, time, piece=None):
        """A token event with two less likely alternatives. Give `piece` where it differs from the text."""
        piece = piece or text
        token_id = self.id(piece)
        top = [
            Alternative(token_id, piece, -0.4, 0.8),
            Alternative(self.id(" other"), " other", -1.6, 0.2, "penalties"),
            Alternative(self.id(END_TOKEN), END_TOKEN, -4.0, 0.0, "top_p"),
        ]
        return Token(
            id=token_id,
            piece=piece.replace(" ", "Ġ"),
            raw=piece.encode().hex(),
            text=text,
            time=time,
            logprob=-0.4,
            entropy=1,
            top=top,
        )

    def load(self, listener=None, settings=None):
        self.loads.append(settings)
        error = self.load_error
        if error:
            self.load_error = None
            raise error
        return self.loaded

    def generate(self, request):
        """Plays the next reply. Its script may start with a Prompt, which then replaces the default one."""
        self.requests.append(request)
        self._cancelled = False
        self._killed = False
        reply = self.replies.pop(0) if self.replies else "Fine."
        if isinstance(reply, Exception):
            raise reply
        script = [reply] if isinstance(reply, str) else list(reply)
        pieces = list(self.vocabulary)
        prefix = "".join(pieces[token_id] for token_id in request.prefix_ids) or request.prefix
        yield self.loaded

        has_prompt = bool(script) and isinstance(script[0], Prompt)
        prompt = script.pop(0) if has_prompt else _default_prompt()
        prompt.prefix = prefix
        yield prompt
        yield _prefill()
        yield from self._play(script)

    def _play(self, script):
        """Yields a script's events, and ends the reply if the script does not."""
        token_count = 0
        for item in script:
            if isinstance(item, Exception):
                raise item
            if item is PAUSE or item is HANG:
                self._wait(hanging=item is HANG)
                if self._cancelled:
                    yield Done("cancelled", time=0, kv_used=PROMPT_TOKENS + token_count)
                    return
            elif isinstance(item, str):
                for word in WORD.findall(item):
                    yield self.token(word, _token_time(token_count))
                    token_count += 1
            else:
                yield item
                if isinstance(item, Done):
                    return
        yield self.token("", _token_time(token_count), piece=END_TOKEN)
        yield Done("stop", time=0, kv_used=PROMPT_TOKENS + token_count, prefill_ms=80)

    def _wait(self, *, hanging):
        self._hanging = hanging
        self.paused.set()
        if hanging or not self._cancelled:
            was_released = self._released.wait(timeout=60)
            assert was_released
        self._released.clear()
        self.paused.clear()
        if self._killed:
            raise Interrupted

    def release(self):
        self._released.set()

    def cancel(self):
        self._cancelled = True
        if self.paused.is_set() and not self._hanging:
            self.release()

    def kill(self):
        self._killed = True
        self.release()

    def reset(self):
        self.resets += 1

    def count(self, text, settings=None):
        return len(text.split())

    def preview(self, request):
        spans = [
            Span("<|start|>", special=True, cached=True),
            Span("old\n", special=False, cached=True),
            Span(END_TOKEN, special=True, cached=False),
            Span(request.messages[-1].content, special=False, cached=False),
        ]
        words = sum(self.count(message.content) for message in request.messages)
        return Preview(spans, tokens=10 + words, cached=4, dropped=0, capacity=2048)

    def device_memory(self):
        return {"RPC0": (3 * GIB, 8 * GIB)}
