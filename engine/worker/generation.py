"""The decode loop. It runs in the worker and emits the events of one reply."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenglass.engine import structured
from tokenglass.engine.errors import Crashed, EngineError, InputError, Interrupted, OutOfMemory
from tokenglass.engine.events import Alternative, Batch, Done, FinishReason, Notice, Phase, Progress, Prompt, Token
from tokenglass.engine.native.sampler import Choice, Sampler
from tokenglass.engine.request import Request
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.decoder import StreamDecoder
from tokenglass.engine.text.parser import opener
from tokenglass.engine.worker.budget import Budget
from tokenglass.engine.worker.calls import Calls
from tokenglass.engine.worker.draft import Lookup
from tokenglass.engine.worker.drafter import Drafter
from tokenglass.engine.worker.host import Chat, Host
from tokenglass.engine.worker.sequence import PrefillPlan

if TYPE_CHECKING:
    from tokenglass.engine.worker.constraint import Constraint

_LONGEST_DRAFT = 16
_NOTICEABLE_MS = 80  # after a step this long, a token is sent at once instead of with the next group


def generate(host: Host, request: Request) -> None:
    structured.require_consistent((request := host.following(request)).settings)
    if request.history is not None or not request.settings.reuse_context:
        host.close_context()
    chat = host.chat(request.settings)
    chat.announce(request)
    chat.turn_to(request.conversation)
    if request.history is not None:
        chat.sequence.replay(request.history)
        chat.sequence.seek(request.cached)
    settings = request.settings
    kept = request.conversation and settings.resume_limit_mb and request.history is None
    shelf = host.gallery.shelf = DiskCache(request.conversation or "", settings.resume_limit_mb) if kept else None
    try:
        _Generation(host, chat, request, shelf if settings.reuse_context else None).run()
    except (Crashed, OutOfMemory):
        host.close_context()  # it may have been lost while it grew
        raise
    finally:
        host.gallery.shelf = None


class _Generation:
    def __init__(self, host: Host, chat: Chat, request: Request, shelf: DiskCache | None = None) -> None:
        self.began, self.shelf = time.perf_counter(), shelf
        self.host, self.chat, self.request = host, chat, request
        self.sequence, self.vocab, self.settings = chat.sequence, chat.sequence.vocab, request.settings
        self.decoder = StreamDecoder()
        self.done = Done("cancelled", 0)
        self.sampled, self.slow = 0, False
        self.budget, self.calls = Budget(-1), Calls()
        self.constraint: Constraint | None = None
        self.unsent: tuple[Callable[[], list[Batch]], float] = list, 0  # the latest call's batches, and their time
        self.taken: list[tuple[Token, Choice]] = []

    def now(self) -> float:
        return round((time.perf_counter() - self.began) * 1000, 3)

    def run(self) -> None:
        plan, seed = self.begin()
        sequence, done = self.sequence, self.done
        lookup = Lookup(plan.ids, sequence.most_outputs - 1 if self.settings.draft == "lookup" else 0)
        try:
            self.prefill(plan)
            if drafter := self.chat.drafter:
                drafter.begin()
                drafter.follow(plan.ids)
            with sequence.sampler(self.settings, seed, plan.ids, self.chat.growth.limit) as sampler:
                done.finish_reason = self.decode(sampler, lookup)
        except Interrupted:
            pass
        except InputError as error:
            if self.sampled:  # the request was taken, and there is a reply to keep
                raise EngineError(f"the reply ended after {self.sampled} tokens: {error}") from None
            raise
        finally:
            self.send()
        done.text, done.cut_character = self.decoder.flush(), self.decoder.invalid and not self.decoder.stopped
        for call in self.calls.take(done.text, self.now(), last=True):
            self.host.emit(call)
        done.finish_reason = "tool_calls" if self.calls.count and done.finish_reason == "stop" else done.finish_reason
        done.time, done.kv_used = self.now(), sequence.used()
        self.host.emit(done, now=True)
        if not done.non_finite:
            self.chat.resuming.keep(self.shelf)

    def begin(self) -> tuple[PrefillPlan, int]:
        """Build the prompt, keep what the cache shares with it, and announce it."""
        if self.request.images or min(self.request.prompt_ids or [0]) < 0:
            self.sequence.vision()
            self.began = time.perf_counter()  # loading is no part of the time to first token
        self.chat.resuming.restore(
            self.request.conversation, self.shelf, lambda: self.chat.prepare(self.request)[2].ids, self.chat.make_room
        )
        rendered, prefix, plan = self.chat.prepare(self.request)
        seed = secrets.randbelow(2**31) if self.settings.seed in (None, -1) else self.settings.seed or 0
        start = self.decoder.push(b"".join(map(self.vocab.bytes_of, prefix)))
        self.decoder.stops = self.settings.stop
        prompt = Prompt(0, seed, rendered.text, plan.ids, dropped=rendered.dropped, prefix=start, prefix_ids=prefix)
        if min(plan.ids) < 0:
            vision = self.sequence.vision()
            prompt.images, prompt.projector = vision.seen(plan.ids), str(vision.header.path)
            prompt.projector_fingerprint = vision.header.fingerprint
        prompt.framing = framing = self.chat.prompter.framing(self.settings)
        if framing.calling:
            prompt.framing = replace(framing, calling=replace(framing.calling, salt=seed + len(plan.ids) - len(prefix)))
        opened = opener(rendered.text, prompt.framing)
        prompt.thinking = bool(opened) and not self.settings.raw
        self.budget = Budget(self.settings.reasoning_budget, prompt.framing, self.vocab, opened + start)
        self.calls = Calls(prompt.framing, opened + start)
        if structured.constrains(self.settings):  # a schema is refused before the cache is touched
            from tokenglass.engine.worker import constraint

            openers = self.chat.prompter.openers(self.settings, rendered.text)
            self.constraint = constraint.Constraint(self.vocab, self.settings, prompt, openers)
        plan = self.sequence.apply(plan)
        if not self.make_room(len(plan.ids) + 1):  # after the rewind, since a sliding window cannot rewind once moved
            self.decoder = StreamDecoder()
            return self.begin()  # the limit has fallen to the present size, so the prompt is fitted to that
        prompt.request, prompt.cached, prompt.miss = self.sequence.requests, plan.keep, plan.miss
        prompt.history, prompt.boundaries = self.sequence.history, list(plan.boundaries)
        prompt.loaded = self.sequence.loaded
        self.host.emit(prompt, now=True)  # a crash in the prefill must not take the evidence with it
        if rendered.dropped:
            self.host.emit(Notice(f"The {rendered.dropped} oldest messages no longer fit in the context."))
        if self.request.messages and (lost := self.chat.prompter.unspellable(self.request.messages[-1].content)):
            codes = ", ".join(f"U+{ord(char):04X}" for char in lost[:8])
            self.host.emit(Notice(f"This model's vocabulary cannot spell {codes}, so the model does not see it whole."))
        return plan, seed

    def make_room(self, tokens: int) -> bool:
        """A replay begins at its full size, and moves its cache where the recorded context grew."""
        if len(self.sequence.tokens) in self.request.moves:
            self.sequence.resize(self.sequence.size)
        return self.chat.make_room(tokens)

    def prefill(self, plan: PrefillPlan) -> None:
        total, started = len(plan.ids) - plan.keep, self.now()
        label = "Reading the image" if min(plan.ids[plan.keep :]) < 0 else "Reading the prompt"
        for start, tokens, outputs in plan.prefill:
            if total > self.sequence.most_outputs:
                self.host.emit(Progress(label, start - plan.keep, total), now=True)
            self.submit(tokens, outputs, "prefill")
        self.sequence.synchronize()
        self.done.prefill_ms = round(self.now() - started, 3)

    def submit(self, tokens: list[int], outputs: int, phase: Phase) -> None:
        began = self.now()
        self.unsent = self.sequence.submit(tokens, outputs, phase, self.send), (ended := self.now())
        self.slow = ended - began > _NOTICEABLE_MS
        if phase == "prefill" or self.slow:
            self.send()

    def send(self, now: bool = False) -> None:
        """The latest call, and the tokens drawn from it. This waits for the next call: a GPU is then at work, and on a
        CPU the parent wakes while sampling leaves a core idle."""
        (batches, stamp), taken, vocab = self.unsent, self.taken, self.vocab
        self.unsent, self.taken = (list, 0), []

        def describe() -> Iterator[Token | Batch]:
            for batch in batches():
                batch.time = stamp
                yield batch
            for token, choice in taken:
                token.piece, token.non_finite = vocab.piece(choice.token), choice.non_finite
                token.masked, token.allowed = choice.masked, choice.allowed
                token.logprob, token.entropy = round(choice.logprob, 5), round(choice.entropy, 5)
                for other, logprob, final, fate in choice.top:
                    text = vocab.bytes_of(other).decode(errors="backslashreplace")
                    token.top.append(Alternative(other, text, logprob, final, fate))
                yield token

        self.host.emit(describe, now=now)

    def decode(self, sampler: Sampler, lookup: Lookup) -> FinishReason:
        sequence = self.sequence
        draft: list[int] = []
        source: Lookup | Drafter = lookup
        if self.settings.max_tokens == 0:
            return "length"
        while True:
            # Each position is sampled as usual. A drafted token only saves the next call when the draw agrees with it.
            for accepted in range(len(draft) + 1):
                forced = None if self.decoder.pending else self.budget.forced()
                allowed = self.constraint.mask() if self.constraint and forced is None else None
                choice = sampler.sample(sequence.logits(accepted - len(draft) - 1), forced, allowed)
                agreed = choice is not None and draft[accepted : accepted + 1] == [choice.token]
                finish = self.take(choice, agreed, forced is not None)
                if choice is None or finish or not agreed:
                    break
            if draft:
                source.report(len(draft), accepted + agreed)
                self.done.drafted, self.done.accepted = (
                    self.done.drafted + len(draft),
                    self.done.accepted + accepted + agreed,
                )
                lookup.tokens += draft[:accepted]
                sequence.seek(len(sequence.tokens) - len(draft) + accepted)
            if choice is None or finish:
                return finish or "stop"
            if (room := self.chat.growth.limit - len(sequence.tokens) - 1) < 0:
                return "context"
            lookup.tokens.append(choice.token)
            source, draft = lookup, lookup.propose()[:room] if lookup.most else []
            if not draft and self.chat.drafter:
                source = self.chat.drafter
                draft = source.propose(lookup.tokens, min(room, sequence.most_outputs - 1, _LONGEST_DRAFT))
            if not self.make_room(len(sequence.tokens) + 1 + len(draft)):
                return "context"
            self.submit([choice.token, *draft], len(draft) + 1, "draft" if draft else "decode")

    def take(self, choice: Choice | None, drafted: bool, forced: bool) -> FinishReason | None:
        """Emit a sampled token, and say whether it ends the reply."""
        if choice is None:
            self.done.non_finite = True
            return "stop"
        stamp, vocab, decoder = self.now(), self.vocab, self.decoder
        data, ends = vocab.bytes_of(choice.token), vocab.ends_turn(choice.token)
        if self.constraint:
            self.constraint.take(choice.token)
        decoder.stops = () if forced else self.settings.stop
        text = decoder.push(b"" if ends and not forced else data)
        token = Token(choice.token, None, data.hex(), text, stamp, decoder.pending.hex(), decoder.held, decoder.invalid)
        token.drafted, token.forced = drafted, forced
        self.budget.take(text)
        self.taken.append((token, choice))
        self.sampled += 1
        if (calls := self.calls.take(text, stamp)) or self.sampled == 1 or self.slow:
            self.send(now=True)
        for call in calls:
            self.host.emit(call)
        if (ends and not forced) or decoder.stopped:
            return "stop"
        return "length" if self.sampled == self.settings.max_tokens else None
