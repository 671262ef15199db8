"""The owner of a context's cache: what it holds, what a prompt can keep of that, and the calls that change it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from tokenglass.configs import InputError, Settings
from tokenglass.engine.errors import ContextFull, Interrupted
from tokenglass.engine.events import Batch, Phase, Step
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.graph import Floats
from tokenglass.engine.native.sampler import Sampler, likeliest
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.watch import Watch, needs_tap

__all__ = ["Floats", "Plan", "Sequence", "likeliest"]
_REQUESTS_KEPT = 2


@dataclass(frozen=True)
class Plan:
    ids: list[int]
    keep: int  # tokens that stay in the cache
    prefill: list[Step]  # the calls that add the rest
    miss: str | None  # why no more is kept


class Sequence:
    """`tokens` is what the cache holds. `watch` is the level of the input check, and `tap` allows `subscribe`."""

    def __init__(
        self, model: Model, settings: Settings, cancelled: Callable[[], bool], watch: str = "off", tap: bool = False
    ) -> None:
        if not model.generates:
            raise InputError(f"{model.header.name} is not a model that continues text; try `tokenglass embed`")
        self.model, self.vocab, self.cancelled = model, model.vocab, cancelled
        self._context = context = Context(model, settings, tap=tap or needs_tap(model.header, watch))
        self.size, self.batch, self.ubatch, self.threads = context.size, context.batch, context.ubatch, context.threads
        self.most_outputs, self.flash_attn, self.memory = context.most_outputs, context.flash_attn, context.memory()
        self.used, self.logits, self.subscribe = context.used, context.logits, context.subscribe
        self.synchronize, self.close = context.synchronize, context.close
        self.tokens: list[int] = []
        self.requests = 0
        self.history: list[Step] = []  # the calls that rebuild the state which the latest request met
        self._watch = Watch(context, model.header, watch)
        self._journal: list[Step] = []
        self._starts: list[int] = []  # where the latest requests begin in the journal

    def plan(self, ids: list[int], *, reuse: bool = True, dropped: bool = False) -> Plan:
        """How a prompt would enter. This changes nothing. `dropped` says that old turns were left out of it."""
        held = self.tokens if reuse else []
        common = shared(ids, held)
        keep, miss = min(common, len(ids) - 1), None  # the last token must run, to give logits
        if not held:
            miss = "the cache was empty"
        elif not self._can_keep(keep):
            kind = "recurrent state" if self.model.recurrent else "sliding-window cache"
            keep, miss = 0, f"the {kind} cannot be rewound to token {common}"
        elif common < min(len(held), len(ids)):
            cause = "old turns left the context, so " if dropped else ""
            miss = f"{cause}the prompt differs from the {len(held)} cached tokens at token {common}"
        starts = range(keep, len(ids), self.batch)
        return Plan(ids, keep, [Step(at, ids[at : at + self.batch], int(at == starts[-1])) for at in starts], miss)

    def apply(self, plan: Plan) -> Plan:
        """Begin a request, with only what the plan keeps. Returns the plan that holds, whose prefill is to be made."""
        if len(self._starts) > _REQUESTS_KEPT:  # of older requests, only what they left in the cache is journalled
            del self._starts[0]
            old, kept = self._starts[0], list[Step]()
            for step in self._journal[:old]:
                while kept and kept[-1].start >= step.start:
                    kept.pop()
                kept.append(step)
            self._journal[:old] = kept
            self._starts = [start - old + len(kept) for start in self._starts]
        self._starts.append(len(self._journal))
        self.requests, self.history = self.requests + 1, list(self._journal)
        if self._rewind(plan.keep):
            return plan
        return replace(self.plan(plan.ids), miss=f"llama.cpp refused to rewind the cache to token {plan.keep}")

    def _can_keep(self, length: int) -> bool:
        slid_past = self.model.window and self._context.oldest() > max(0, length - self.model.window)
        return length in (0, len(self.tokens)) or not (self.model.recurrent or slid_past)

    def _rewind(self, length: int) -> bool:
        """Keep the first `length` tokens. If the cache cannot do that, empty it and return False."""
        if length >= len(self.tokens) or (length and self._can_keep(length) and self._context.remove_from(length)):
            del self.tokens[length:]
            return True
        self.reset()
        return length == 0

    def reset(self) -> None:
        self._context.clear()
        self.tokens.clear()

    def seek(self, length: int) -> None:
        """Hold exactly the first `length` tokens, by prefilling them again if need be."""
        kept = self.tokens[:length] if length < len(self.tokens) else []
        if not self._rewind(length):
            self.prefill(kept, 0)

    def decode(self, tokens: list[int], outputs: int = 1) -> None:
        """Append at most `batch` tokens in one call, keeping logits for the last `outputs` of them."""
        if self.cancelled():
            raise Interrupted
        if (end := (start := len(self.tokens)) + len(tokens)) > self.size:
            raise ContextFull(f"{end} tokens do not fit in a context of {self.size}")
        try:
            whole = self._context.decode(tokens, start, outputs, self.cancelled)
        except Exception:
            self.reset()
            raise
        self.tokens += tokens
        if whole:
            self._journal.append(Step(start, list(tokens), outputs))
            return
        # Whole micro-batches stay in the cache, but a recurrent state may be half written.
        kept = 0 if self.model.recurrent else min(self.used(), end)
        self._journal += [Step(start, self.tokens[start:kept], 0)] if kept > start else []
        self._rewind(kept)
        raise Interrupted

    def submit(self, tokens: list[int], outputs: int, phase: Phase) -> Callable[[], list[Batch]]:
        """`decode` under the input check. What this returns describes each micro-batch, and can wait."""
        start = len(self.tokens)
        self._watch.begin()
        self.decode(tokens, outputs)
        return self._watch.end(Batch(self.requests, phase, start, list(tokens), kv_used=self.used()))

    def prefill(self, tokens: list[int], outputs: int = 1) -> None:
        """Append any number of tokens, a batch at a time."""
        for at in range(0, len(tokens), self.batch):
            part = tokens[at : at + self.batch]
            self.decode(part, min(outputs, len(part)) if at + self.batch >= len(tokens) else 0)

    def replay(self, steps: list[Step]) -> None:
        """Repeat another context's calls. Batch shapes change rounding, so this is how a state is rebuilt exactly."""
        for start, tokens, outputs in steps:
            self.seek(start)
            self.prefill(tokens, min(outputs, self.most_outputs))

    def sampler(self, settings: Settings, seed: int, history: list[int]) -> closing[Sampler]:
        return closing(Sampler(self.vocab, settings, seed, history, self.size))
