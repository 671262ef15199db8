"""The decode loop. It runs in the worker and emits the events of one reply."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine import structured
from tokenglass.engine.errors import Crashed, Interrupted, OutOfMemory
from tokenglass.engine.events import Batch, Done, FinishReason, Notice, Phase, Progress, Prompt, Token
from tokenglass.engine.markers import Framing
from tokenglass.engine.native.sample import Draw
from tokenglass.engine.native.sampler import Sampler
from tokenglass.engine.native.threads import sharing
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.request import Request, choose_seed
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.decoder import StreamDecoder
from tokenglass.engine.text.parser import opener
from tokenglass.engine.worker.host import Host, PreparedPrompt, Slot
from tokenglass.engine.worker.model_draft import ModelDrafter
from tokenglass.engine.worker.ngram_draft import NgramDrafter
from tokenglass.engine.worker.reasoning_budget import ReasoningBudget
from tokenglass.engine.worker.sequence import PrefillPlan
from tokenglass.engine.worker.tool_calls import ToolCalls
from tokenglass.engine.worker.vision import has_image, needs_projector
from tokenglass.engine.worker.watch import LaterBatches

if TYPE_CHECKING:
    from tokenglass.engine.worker.constraint import Constraint

_LONGEST_MODEL_DRAFT = 16  # tokens
_NOTICEABLE_MS = 80  # after a step this long, a token is sent at once instead of with the next group
_MOST_UNSPELLABLE_SHOWN = 8  # characters


def generate(host: Host, request: Request) -> None:
    """The job that answers a request."""
    request = host.advised_request(request)
    settings = request.settings
    structured.require_consistent(settings)
    if request.history is not None or not settings.reuse_context:
        host.close_context()
    slot = host.slot_for(request)
    slot.announce(request)
    slot.switch_to(request.conversation)
    if request.history is not None:
        slot.sequence.replay(request.history)
        slot.sequence.seek(request.cached)

    disk_cache = _disk_cache(request)
    host.images.disk_cache = disk_cache
    try:
        _Generation(host, slot, request, disk_cache if settings.reuse_context else None).run()
    except (Crashed, OutOfMemory):
        host.close_context()  # it may have been lost while it grew
        raise
    finally:
        host.images.disk_cache = None


def _disk_cache(request: Request) -> DiskCache | None:
    """Where this request's conversation keeps its work, if it is saved and this is no replay."""
    limit_mb = request.settings.resume_limit_mb
    if request.conversation and limit_mb and request.history is None:
        return DiskCache(request.conversation, limit_mb)
    return None


class _Generation:
    """One reply, from the prompt to Done. The cache is resumed from `disk_cache` and saved there, if there is one."""

    def __init__(self, host: Host, slot: Slot, request: Request, disk_cache: DiskCache | None) -> None:
        self.began = time.perf_counter()
        self.host = host
        self.slot = slot
        self.request = request
        self.disk_cache = disk_cache
        self.settings = request.settings
        self.sequence = slot.sequence
        self.vocab = slot.sequence.vocab

        # What follows the reply as it grows. The last four are set up once the prompt is known.
        self.decoder = StreamDecoder()
        self.ngram_drafter = NgramDrafter()
        self.tool_calls = ToolCalls()
        self.budget: ReasoningBudget | None = None
        self.constraint: Constraint | None = None
        self.sampler: Sampler | None = None

        self.tokens: list[int] = []  # the prompt, and all that has been sampled
        self.sampled_count = 0
        self.done = Done("cancelled", time=0)

        # The latest call of the model and the tokens drawn from it, until `send` takes them.
        self.unsent_batches: LaterBatches | None = None
        self.unsent_tokens: list[tuple[Token, Draw]] = []
        self.call_ended = 0.0
        self.call_was_slow = False

    def elapsed_ms(self) -> float:
        return int((time.perf_counter() - self.began) * 1e6) / 1000  # `round` is slow enough to show between calls

    def run(self) -> None:
        """Make the whole reply. One that is cancelled still ends with Done."""
        plan, seed = self.begin()
        self.tokens = list(plan.ids)
        try:
            self.prefill(plan)
            if self.slot.model_drafter:
                self.slot.model_drafter.begin_reply(plan.ids, reuse=plan.keep > 0)
            longest = self.slot.growth.limit
            defers = self.sequence.computes_in_background
            with self.sequence.sampler(self.settings, seed, plan.ids, longest, defers=defers) as sampler:
                self.sampler = sampler
                self.done.finish_reason = self.decode(sampler)
        except Interrupted:
            pass  # Done already says "cancelled"
        except InputError as error:
            if self.sampled_count:  # the request was taken, and there is a reply to keep
                raise EngineError(f"the reply ended after {self.sampled_count} tokens: {error}") from None
            raise
        finally:
            self.send()
        self.finish()

    # The prompt

    def begin(self) -> tuple[PrefillPlan, int]:
        """Build the prompt, keep what the cache shares with it, and announce it. Returns its plan, and the seed."""
        if needs_projector(self.request):
            self.sequence.vision()
            self.began = time.perf_counter()  # loading the projector is no part of the time to first token
        self.slot.resume(self.request, self.disk_cache)
        prepared = self.slot.prepare(self.request)
        seed = choose_seed(self.settings)
        prompt = self.describe_prompt(prepared, seed)
        self.set_up_reply(prompt, prepared.rendered.text)  # so a schema is refused before the cache is touched

        plan = self.sequence.apply(prepared.plan)
        fits = self.make_room(len(plan.ids) + 1)  # after the rewind, since a sliding window cannot rewind once moved
        if not fits:  # the limit has fallen to the present size, so the prompt is fitted to that
            self.decoder = StreamDecoder()
            return self.begin()
        self.announce_prompt(prompt, plan)
        return plan, seed

    def describe_prompt(self, prepared: PreparedPrompt, seed: int) -> Prompt:
        """The Prompt event, as far as it is known before the cache is cut. The reply's prefix enters the decoder."""
        ids = prepared.plan.ids
        prefix_bytes = b"".join(map(self.vocab.bytes_of, prepared.prefix_ids))
        prefix = self.decoder.push(prefix_bytes)
        self.decoder.stops = self.settings.stop  # only now, since a stop string in the prefix ends nothing
        prompt = Prompt(
            request=0,
            seed=seed,
            text=prepared.rendered.text,
            ids=ids,
            dropped=prepared.rendered.dropped,
            prefix=prefix,
            prefix_ids=prepared.prefix_ids,
        )
        if has_image(ids):
            vision = self.sequence.vision()
            prompt.images = vision.images_in(ids)
            prompt.projector = str(vision.header.path)
            prompt.projector_fingerprint = vision.header.fingerprint
            prompt.projector_device = vision.device.name if vision.device else "CPU"
        framing = self.slot.prompter.framing(self.settings)
        prompt.framing = _with_call_salt(framing, seed + len(ids) - len(prepared.prefix_ids))
        return prompt

    def set_up_reply(self, prompt: Prompt, prompt_text: str) -> None:
        """Note whether the prompt opens a reasoning block, and start the budget, the tool calls and the constraint."""
        opened = opener(prompt_text, prompt.framing)
        prompt.thinking = bool(opened) and not self.settings.raw
        reply_so_far = opened + prompt.prefix
        if self.settings.reasoning_budget >= 0:
            self.budget = ReasoningBudget(self.settings.reasoning_budget, prompt.framing, self.vocab, reply_so_far)
        self.tool_calls = ToolCalls(prompt.framing, reply_so_far)
        if structured.constrains(self.settings):
            from tokenglass.engine.worker import constraint

            openers = self.slot.prompter.openers(self.settings, prompt_text)
            self.constraint = constraint.Constraint(self.vocab, self.settings, prompt, openers)

    def announce_prompt(self, prompt: Prompt, plan: PrefillPlan) -> None:
        """Emit the Prompt event with what the cache kept of it, and say what the model will not see."""
        prompt.request = self.sequence.requests
        prompt.cached = plan.keep
        prompt.miss = plan.miss
        prompt.history = self.sequence.history
        prompt.boundaries = list(plan.boundaries)
        prompt.loaded = self.sequence.tokens_from_disk
        self.host.emit(prompt, now=True)  # a crash in the prefill must not take the evidence with it

        if prompt.dropped:
            self.host.emit(Notice(f"The {prompt.dropped} oldest messages no longer fit in the context."))
        if not self.request.messages:
            return
        unspellable = self.slot.prompter.unspellable(self.request.messages[-1].content)
        if unspellable:
            codes = ", ".join(f"U+{ord(character):04X}" for character in unspellable[:_MOST_UNSPELLABLE_SHOWN])
            self.host.emit(Notice(f"This model's vocabulary cannot spell {codes}, so the model does not see it whole."))

    def prefill(self, plan: PrefillPlan) -> None:
        """Submit the part of the prompt that is not cached, with progress unless it is short."""
        began = self.elapsed_ms()
        new_ids = plan.ids[plan.keep :]
        label = "Reading the image" if has_image(new_ids) else "Reading the prompt"
        for step in plan.prefill:
            if len(new_ids) > self.sequence.most_outputs:
                self.host.emit(Progress(label, step.start - plan.keep, len(new_ids)), now=True)
            self.submit(step.tokens, step.outputs, "prefill")
        self.sequence.synchronize()
        self.done.prefill_ms = round(self.elapsed_ms() - began, 3)

    # The loop

    def decode(self, sampler: Sampler) -> FinishReason:
        """Sample from the latest call, and submit that token with any draft of the next ones, until the reply ends."""
        if self.settings.max_tokens == 0:
            return "length"
        drafter: NgramDrafter | ModelDrafter = self.ngram_drafter
        draft: list[int] = []
        while True:
            finish_reason = self.sample_latest_call(sampler, drafter, draft)
            if finish_reason:
                return finish_reason
            length_with_token = len(self.sequence.tokens) + 1
            room_for_draft = self.slot.growth.limit - length_with_token
            if room_for_draft < 0:
                return "context"
            drafter, draft = self.propose_draft(room_for_draft)
            fits = self.make_room(length_with_token + len(draft))
            if not fits:
                return "context"
            call = [self.tokens[-1], *draft]
            self.submit(call, outputs=len(call), phase="draft" if draft else "decode")

    def sample_latest_call(
        self, sampler: Sampler, drafter: NgramDrafter | ModelDrafter, draft: list[int]
    ) -> FinishReason | None:
        """Sample a token, and another for each one that agrees with the draft. Says whether the reply is over.

        Each position is sampled as usual. A drafted token only saves the next call when the draw agrees with it.
        """
        positions = len(draft) + 1
        accepted = 0
        for index in range(positions):
            forced = None
            if self.budget and not self.decoder.pending:  # a character is never cut short
                forced = self.budget.next_forced_token()
            allowed = self.constraint.mask() if self.constraint and forced is None else None
            draw = sampler.draw(self.sequence.logits(index - positions), forced, allowed)
            if draw is None:
                self.done.non_finite = True
                finish_reason: FinishReason | None = "stop"
                break
            agrees = index < len(draft) and draft[index] == draw.token
            if agrees:
                accepted += 1
            finish_reason = self.take(draw, drafted=agrees, forced=forced is not None)
            if finish_reason or not agrees:
                break

        if draft:
            drafter.report(len(draft), accepted)
            self.done.drafted += len(draft)
            self.done.accepted += accepted
            unused = len(draft) - index  # as after any call, the cache is to end just before the last sample
            self.sequence.seek(len(self.sequence.tokens) - unused)
        return finish_reason

    def take(self, draw: Draw, *, drafted: bool, forced: bool) -> FinishReason | None:
        """Add a sampled token to the reply, and say whether it ends the reply."""
        now = self.elapsed_ms()
        decoder = self.decoder
        data = self.vocab.bytes_of(draw.token)
        ends_turn = self.vocab.ends_turn(draw.token) and not forced
        if self.constraint:
            self.constraint.take(draw.token)
        decoder.stops = () if forced else self.settings.stop
        text = decoder.push(b"" if ends_turn else data)
        if self.budget:
            self.budget.take(text)

        token = Token(
            id=draw.token,
            piece=None,  # this and the probabilities can wait until the token is sent
            raw=data.hex(),
            text=text,
            time=now,
            pending=decoder.pending.hex(),
            held=decoder.held,
            invalid=decoder.invalid,
            drafted=drafted,
            forced=forced,
        )
        self.unsent_tokens.append((token, draw))
        self.tokens.append(draw.token)
        self.sampled_count += 1

        calls = self.tool_calls.take(text, now)
        if calls or self.sampled_count == 1 or self.call_was_slow:
            self.send(now=True)
        for call in calls:
            self.host.emit(call)

        if ends_turn or decoder.stopped:
            return "stop"
        if self.sampled_count == self.settings.max_tokens:
            return "length"
        return None

    def propose_draft(self, room: int) -> tuple[NgramDrafter | ModelDrafter, list[int]]:
        """A guess at up to `room` more tokens, and who made it. A draft model is asked where n-grams give none."""
        most = min(room, self.sequence.most_outputs - 1)
        draft = self.ngram_drafter.propose(self.tokens, most) if self.settings.draft == "lookup" else []
        model_drafter = self.slot.model_drafter
        if draft or not model_drafter:
            return self.ngram_drafter, draft
        return model_drafter, model_drafter.propose(self.tokens, min(most, _LONGEST_MODEL_DRAFT))

    def make_room(self, tokens: int) -> bool:
        """Let the context hold this many tokens. False if it cannot."""
        # A replay begins at its full size, and moves its cache where the recorded context grew.
        if len(self.sequence.tokens) in self.request.moves:
            self.sequence.resize(self.sequence.size)
        return self.slot.make_room(tokens)

    def submit(self, tokens: list[int], outputs: int, phase: Phase) -> None:
        """Make one call of the model, and send the events of the call before while it runs."""
        began = self.elapsed_ms()
        self.unsent_batches = self.sequence.submit(tokens, outputs, phase, meanwhile=self.send)
        self.call_ended = self.elapsed_ms()
        self.call_was_slow = self.call_ended - began > _NOTICEABLE_MS
        if phase == "prefill" or self.call_was_slow:
            self.send()

    def send(self, *, now: bool = False) -> None:
        """Emit the latest call's batches, and the tokens drawn from it.

        Usually this waits for the next call: a GPU is then at work, and on a CPU the parent wakes while sampling leaves
        a core idle.
        """
        events = partial(_call_events, self.unsent_batches, self.call_ended, self.unsent_tokens, self.vocab)
        self.unsent_batches = None
        self.unsent_tokens = []
        if self.sampler:
            self.sampler.measure_waiting()
        self.host.emit(events, now=now)

    def finish(self) -> None:
        """Emit what the buffers still hold, and Done. Then save the cache."""
        done = self.done
        done.text = self.decoder.flush()
        done.cut_character = self.decoder.invalid and not self.decoder.stopped
        for call in self.tool_calls.take(done.text, self.elapsed_ms(), last=True):
            self.host.emit(call)
        if self.tool_calls.count and done.finish_reason == "stop":
            done.finish_reason = "tool_calls"
        done.time = self.elapsed_ms()
        done.kv_used = self.sequence.used()
        done.other_load = sharing.mean_load
        self.host.emit(done, now=True)
        if self.disk_cache and not done.non_finite:
            self.slot.saved_state.save(self.disk_cache)


def _with_call_salt(framing: Framing, salt: int) -> Framing:
    """The framing with the number from which the ids of this reply's tool calls are made."""
    if not framing.calling:
        return framing
    return replace(framing, calling=replace(framing.calling, salt=salt))


def _call_events(
    batches: LaterBatches | None,
    call_ended: float,
    tokens: list[tuple[Token, Draw]],
    vocab: Vocab,
) -> Iterator[Batch | Token]:
    """The events of one call, completed with all that was too dear to work out between calls."""
    if batches:
        for batch in batches():
            batch.time = call_ended
            yield batch
    for token, draw in tokens:
        token.piece = vocab.piece(draw.token)
        token.logprob = round(draw.logprob, 5)
        token.entropy = round(draw.entropy, 5)
        token.top = draw.alternatives(vocab)
        token.non_finite = draw.non_finite
        token.masked = draw.masked
        token.allowed = draw.allowed_count
        yield token
