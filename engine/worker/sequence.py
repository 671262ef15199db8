"""The owner of a context's cache: what it holds, what a prompt can keep of that, and the calls that change it."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from tokenglass.configs import InputError, Settings
from tokenglass.engine import tiles
from tokenglass.engine.errors import ContextFull, Interrupted
from tokenglass.engine.events import MOVE, RESTORE, SAVE, Batch, Phase, Step, prefill_steps
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.graph import Floats
from tokenglass.engine.native.sampler import Sampler, likeliest
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.worker.checkpoints import Checkpoints
from tokenglass.engine.worker.journal import Journal
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.vision import Tile, Vision
from tokenglass.engine.worker.watch import Fed, Watch, needs_tap

__all__ = ["Floats", "PrefillPlan", "Sequence", "likeliest"]


@dataclass(frozen=True)
class PrefillPlan:
    ids: list[int]
    keep: int  # tokens that stay in the cache
    prefill: list[Step]  # the calls that add the rest
    miss: str | None  # why no more is kept
    boundaries: tuple[int, ...] = ()  # the lengths at which a checkpoint is made


def _blind() -> Vision:
    raise InputError("no image can go here")


class Sequence:
    """`tokens` is what the cache holds. `watch` is the level of the input check, and `tap` allows `subscribe`."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        cancelled: Callable[[], bool],
        watch: str = "off",
        read_graph: bool = False,
        vision: Callable[[], Vision] = _blind,
    ) -> None:
        if not model.generates:
            raise InputError(f"{model.header.name} is not a model that continues text; try `tokenglass embed`")
        self.model, self.vocab, self.cancelled = model, model.vocab, cancelled
        self._context = context = Context(model, settings, read_graph=read_graph or needs_tap(model.header, watch))
        self.size, self.batch, self.ubatch, self.threads = context.size, context.batch, context.ubatch, context.threads
        self.most_outputs, self.flash_attn, self.memory = context.most_outputs, context.flash_attn, context.memory()
        self.vision, self.logits, self.subscribe = vision, context.logits, context.subscribe
        self.synchronize, self.close = context.synchronize, context.close
        self.tokens: list[int] = []
        self._saved: dict[int, int] = {}  # M-RoPE: by where a tile ends, how many fewer positions it has than rows
        self._mark: dict[int, bytearray] = {}  # a recurrent state from just before the latest draft, by its length
        self.loaded = 0  # tokens at the start that came from disk
        self.requests = 0
        self.history: list[Step] = []  # the calls that rebuild the state which the latest request met
        self._settings = settings
        self.checkpoints = Checkpoints(self._most_checkpoints())
        self._boundaries: tuple[int, ...] = ()
        self._watch, self._journal = Watch(context, model, watch), Journal(ring=self._slides())

    def _slides(self) -> bool:
        """Whether the context is long enough for the model's window to move on."""
        return 0 < self.model.window < self.size and not self._settings.swa_full

    def _most_checkpoints(self) -> int:
        return self._settings.checkpoints if self.model.recurrent or self._slides() else 0

    def resize(self, size: int) -> None:
        """Move into a context of `size` tokens, with no prefill. If that cannot be allocated, the size stays."""
        self._context.resize(size)
        self.size = self._context.size
        self.memory = self._context.memory()
        self.checkpoints.most = self._most_checkpoints()
        self._journal.ring = self._slides()
        if self.tokens:
            self._journal.add(Step(len(self.tokens), [], MOVE))

    def _position(self, length: int) -> int:
        return length - sum(saved for end, saved in self._saved.items() if end <= length) if self._saved else length

    def used(self) -> int:
        """Tokens in the cache, by the positions that llama.cpp reports."""
        if len(self.tokens) in self._saved:  # all the rows of such a tile report its first position
            return len(self.tokens)
        return self._context.used() + sum(self._saved.values())

    def see(self, image: Image) -> list[int]:
        return self.vision().ids(image)

    def admit(self, ids: list[int]) -> None:
        """Refuse a prompt whose images cannot enter."""
        for start, end in tiles.spans(ids, len(ids)) if min(ids) < 0 else ():
            shape = self.vision().shape(ids[start], end - start) if ids[start] < 0 else None
            if shape and not shape.causal and shape.count > self.ubatch:
                raise InputError(
                    f"this model reads the {shape.count} tokens of an image in one micro-batch, and that holds "
                    f"{self.ubatch}: use -ub {shape.count} -b {max(shape.count, self.batch)}, or --image-max-tokens"
                )

    def plan(
        self, ids: list[int], *, reuse: bool = True, dropped: bool = False, boundaries: Iterable[int] = ()
    ) -> PrefillPlan:
        """How a prompt would enter. This changes nothing. `dropped` says that old turns were left out of it.

        `boundaries` are the lengths that later prompts are likely to share with it.
        """
        held = self.tokens if reuse else []
        common = shared(ids, held)
        keep, miss = tiles.outside(ids, min(common, len(ids) - 1)), None  # the last token must run, to give logits
        keep = tiles.outside(held, keep)
        if not held:
            miss = "the cache was empty"
        elif not self._can_keep(keep):
            kind = "recurrent state" if self.model.recurrent else "sliding-window cache"
            keep, miss = self.checkpoints.latest(keep), f"the {kind} cannot be rewound to token {common}"
            if keep:
                miss = f"the {kind} went back to its checkpoint at token {keep}"
        elif common < min(len(held), len(ids)):
            cause = "old turns left the context, so " if dropped else ""
            miss = f"{cause}the prompt differs from the {len(held)} cached tokens at token {common}"
        stops = sorted(
            {
                at
                for at in (tiles.outside(ids, each) for each in boundaries)
                if max(1, keep) <= at < len(ids) and self.checkpoints.most
            }
        )
        return PrefillPlan(ids, keep, prefill_steps(ids, keep, stops, self.batch), miss, tuple(stops))

    def apply(self, plan: PrefillPlan) -> PrefillPlan:
        """Begin a request, with only what the plan keeps. Returns the plan that holds, whose prefill is to be made."""
        self.requests, self.history = self.requests + 1, self._journal.begin_request()
        if self._rewind(plan.keep) != plan.keep:
            refused = f"llama.cpp refused to rewind the cache to token {plan.keep}"
            plan = replace(self.plan(plan.ids, boundaries=plan.boundaries), miss=refused)
        self._boundaries = plan.boundaries
        if plan.keep in plan.boundaries:
            self._save()
        return plan

    def _can_keep(self, length: int) -> bool:
        slid_past = self.model.window and self._context.oldest() > max(0, self._position(length) - self.model.window)
        return length in (0, len(self.tokens)) or not (self.model.recurrent or slid_past)

    def _rewind(self, length: int) -> int:
        """Keep the first `length` tokens, or as many of them as the cache can. Returns how many."""
        if (length := tiles.outside(self.tokens, length)) >= len(self.tokens):
            return self._cut(length)
        if length and self._can_keep(length) and self._context.remove_from(self._position(length)):
            return self._cut(length)
        return self._restore(max([self.checkpoints.latest(length), *(at for at in self._mark if at <= length)]))

    def _cut(self, length: int) -> int:
        del self.tokens[length:]
        self._saved = {end: saved for end, saved in self._saved.items() if end <= length}
        self._mark, self.loaded = (
            {at: state for at, state in self._mark.items() if at <= length},
            min(self.loaded, length),
        )
        self.checkpoints.cut(length)
        return len(self.tokens)

    def _save(self) -> None:
        if self.checkpoints.most and (at := len(self.tokens)) not in self.checkpoints.states:
            self.checkpoints.add(at, self._context.state())
            self._journal.add(Step(at, [], SAVE))

    def _restore(self, length: int) -> int:
        if not (
            length and self._context.restore((self.checkpoints.states | self._mark)[length], self._position(length))
        ):
            self.reset()
            return 0
        self._journal.add(Step(length, [], RESTORE))
        return self._cut(length)

    def mark(self) -> None:
        """Make it cheap for a recurrent model to come back to this point."""
        self._mark = {len(self.tokens): self._context.state()} if self.model.recurrent else {}

    def dump(self) -> list[bytes | bytearray]:
        """All that `load` needs: a line of JSON, the cache, and the latest checkpoints."""
        states = {0: self._context.state(whole=True), **dict(sorted(self.checkpoints.states.items())[-2:])}
        sizes = [(at, len(state)) for at, state in states.items()]
        head = json.dumps([self.tokens, self._journal.steps, [*self._saved.items()], sizes]).encode()
        return [len(head).to_bytes(8), head, *states.values()]

    def load(self, data: memoryview, wanted: Callable[[list[int]], bool]) -> None:
        """Become what was dumped, if its tokens are `wanted`. If llama.cpp refuses it, the cache is empty."""
        at = 8 + int.from_bytes(data[:8])
        tokens, steps, saved, sizes = json.loads(bytes(data[8:at]))
        if not wanted(tokens):
            return
        self.reset()
        states = {length: data[at : (at := at + size)] for length, size in sizes}
        self._saved = dict(saved)
        if not self._context.restore(states.pop(0), self._position(len(tokens)), whole=True):
            return self.reset()
        self.tokens, self.loaded = tokens, len(tokens)
        self.checkpoints.states = {length: bytearray(state) for length, state in states.items()}
        self._journal.become([Step(*step) for step in steps])

    def reset(self) -> None:
        self._context.clear()
        self._cut(0)

    def forget(self) -> None:
        """`reset`, and take the text out of the journal too, which the next traces will carry."""
        self.reset()
        plain_tokens = self.vocab.encode("a") or [0]
        self._journal.blank(filler=plain_tokens[-1])

    def seek(self, length: int) -> None:
        """Hold exactly the first `length` tokens, by prefilling them again if need be."""
        if length < len(self.tokens):
            wanted, self._boundaries = self.tokens[:length], ()
            self.prefill(wanted[self._rewind(length) :], 0)

    def begin(self, step: Step) -> None:
        """Do all that a step says but decode its tokens."""
        if step.outputs == RESTORE and step.start in self.checkpoints.states | self._mark:
            self._restore(step.start)
        self.seek(step.start)
        if step.outputs == SAVE:
            self._save()
        elif step.outputs == MOVE:
            self.resize(self.size)

    def decode(self, tokens: list[int], outputs: int = 1, fed: Callable[[Fed], object] = lambda _: None) -> None:
        """Append at most `batch` tokens in one call, or a tile, keeping logits for the last `outputs` of them."""
        if self.cancelled():
            raise Interrupted
        if (end := (start := len(self.tokens)) + len(tokens)) > self.size:
            raise ContextFull(f"{end} tokens do not fit in a context of {self.size}")
        if tile := self.vision().tile(tokens[0], len(tokens)) if tokens[0] < 0 else None:
            self.admit(tokens)
        if self.model.recurrent and start and 1 < outputs == len(tokens):  # a draft, part of which may be taken back
            self.mark()
        try:
            if tile:
                whole = all(self._feed(tile, len(tokens), outputs, fed))
            else:
                whole = self._context.decode(tokens, self._position(start), outputs, self.cancelled)
        except Exception:
            self.reset()
            raise
        self.tokens += tokens
        if whole:
            if tile and (saved := len(tokens) // tile.shape.count * (tile.shape.count - tile.shape.advance)):
                self._saved[end] = saved
            self._journal.add(Step(start, list(tokens), outputs))
            if end in self._boundaries:
                self._save()
            return
        # Whole micro-batches of text stay in the cache, but a recurrent state may be half written.
        if self.model.recurrent:
            self._restore(self.checkpoints.latest(start))
        else:
            if (kept := start if tile else min(self.used(), end)) > start:
                self._journal.add(Step(start, self.tokens[start:kept], 0))
            self._rewind(kept)
        raise Interrupted

    def _feed(self, tile: Tile, count: int, outputs: int, fed: Callable[[Fed], object]) -> Iterator[bool]:
        """A call for each batch of the rows, and whether it ran to its end. The tile may come several times over."""
        shape, start, encoded = tile.shape, len(self.tokens), tile.encode_ms
        for copy in range(count // shape.count):
            positions = shape.positions(self._position(start) + copy * shape.advance)
            for at in range(0, shape.count, self.batch):
                rows, places = tile.rows[at : at + self.batch], positions[:, at : at + self.batch]
                offset, began = copy * shape.count + at, time.perf_counter()
                wanted = min(outputs, len(rows)) * (offset + len(rows) == count)
                yield self._context.decode_rows(rows, places, shape.causal, wanted, self.cancelled)
                self.synchronize()
                fed(Fed(start + offset, rows, places, encoded, round((time.perf_counter() - began) * 1000, 3)))
                encoded = None

    def submit(
        self, tokens: list[int], outputs: int, phase: Phase, meanwhile: Callable[[], object] = list
    ) -> Callable[[], list[Batch]]:
        """`decode` under the input check. What this returns describes each micro-batch, and can wait.

        On a GPU, llama_decode returns before its work is done, so what is done `meanwhile` costs no time.
        """
        start, calls = len(self.tokens), list[Callable[[], list[Batch]]]()

        def fed(part: Fed) -> None:
            call = Batch(
                self.requests, phase, part.start, tokens[: len(part.rows)], kv_used=part.start + len(part.rows)
            )
            calls.append(self._watch.end(call, part))

        self._watch.begin(phase)
        self.decode(tokens, outputs, fed)
        meanwhile()
        if calls:
            return lambda: [batch for call in calls for batch in call()]
        return self._watch.end(Batch(self.requests, phase, start, list(tokens), kv_used=self.used()))

    def prefill(self, tokens: list[int], outputs: int = 1) -> None:
        """Append any number of tokens, a batch at a time."""
        for at, end in tiles.spans(tokens, self.batch):
            self.decode(tokens[at:end], min(outputs, end - at) if end == len(tokens) else 0)

    def replay(self, steps: list[Step]) -> None:
        """Repeat another context's calls. Batch shapes change rounding, so this is how a state is rebuilt exactly."""
        for step in steps:
            self.begin(step)
            self.prefill(step.tokens, min(step.outputs, self.most_outputs))

    def sampler(self, settings: Settings, seed: int, history: list[int], longest: int = 0) -> closing[Sampler]:
        """`longest` is how far the context may grow, for the penalties whose window is all of it."""
        return closing(Sampler(self.vocab, settings, seed, tiles.text_only(history), max(self.size, longest)))
