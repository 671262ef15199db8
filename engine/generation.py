"""The decode loop. It runs in the worker and emits the events of one reply."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from tokenglass.configs.errors import InputError
from tokenglass.engine import reasoning
from tokenglass.engine.decoder import StreamDecoder
from tokenglass.engine.draft import Lookup
from tokenglass.engine.events import (
    Alternative,
    Batch,
    Done,
    Event,
    FinishReason,
    Notice,
    Phase,
    Progress,
    Prompt,
    Step,
    Token,
)
from tokenglass.engine.host import Chat, Host
from tokenglass.engine.native.context import Cancelled
from tokenglass.engine.native.sampler import Choice, Sampler
from tokenglass.engine.prefix import shared
from tokenglass.engine.prompting import Rendered
from tokenglass.engine.request import Request

_NOTICEABLE_MS = 80  # after a step this long, a token is sent at once instead of with the next group


def generate(host: Host, request: Request, history: list[Step] | None = None, cached: int | None = None) -> None:
    """`history` and `cached`, from a trace, first put a new context into the state that the request met then."""
    if history is not None or not request.settings.reuse_context:
        host.close_context()
    chat = host.chat(request.settings)
    host.emit(chat.loaded)
    if history is not None:
        chat.context.replay(history)
        chat.context.seek(cached or 0)
    _Generation(host, chat, request).run()


def prepare(chat: Chat, request: Request) -> tuple[Rendered, list[int]]:
    """The prompt, and the tokens at its end that already belong to the reply."""
    context, vocab = chat.context, chat.context.model.vocab
    prefix = request.prefix_ids or (vocab.encode(request.prefix) if request.prefix else [])
    if request.prompt_ids is not None:
        if not 0 < len(request.prompt_ids) < context.size:
            raise InputError(f"the prompt has {len(request.prompt_ids)} tokens and the context holds {context.size}")
        text = b"".join(map(vocab.bytes_of, request.prompt_ids)).decode(errors="replace")
        return Rendered(text, request.prompt_ids), prefix
    rendered = chat.prompter.fit(request.with_system(), request.settings, context.size, len(prefix))
    if not request.settings.raw:
        ids = chat.prompter.aligned(rendered.ids, context.tokens)
        rendered.ids = ids if len(ids) + len(prefix) < context.size else rendered.ids
    rendered.ids += prefix
    return rendered, prefix


class _Generation:
    def __init__(self, host: Host, chat: Chat, request: Request) -> None:
        self.began = time.perf_counter()
        self.host, self.chat, self.request = host, chat, request
        self.context, self.vocab, self.settings = chat.context, chat.context.model.vocab, request.settings
        self.decoder = StreamDecoder()
        self.done = Done("cancelled", 0)
        self.sampled, self.slow = 0, False
        self.taken: list[tuple[Token, Choice]] = []

    def now(self) -> float:
        return round((time.perf_counter() - self.began) * 1000, 3)

    def run(self) -> None:
        ids, seed = self.begin()
        context, done = self.context, self.done
        can_draft = self.settings.draft == "lookup" and not context.model.recurrent
        lookup = Lookup(ids, context.most_outputs - 1 if can_draft else 0)
        try:
            self.prefill(ids)
            with closing(Sampler(self.vocab, self.settings, seed, ids, context.size)) as sampler:
                done.finish_reason = self.decode(sampler, lookup)
        except Cancelled:
            pass
        finally:
            self.send()
        done.text, done.cut_character = self.decoder.flush(), self.decoder.invalid and not self.decoder.stopped
        done.time, done.kv_used = self.now(), context.used
        done.drafted, done.accepted = lookup.drafted, lookup.accepted
        self.host.emit(done, now=True)

    def begin(self) -> tuple[list[int], int]:
        """Build the prompt, keep what the cache shares with it, and announce it."""
        rendered, prefix = prepare(self.chat, self.request)
        held = len(self.context.tokens)
        common = shared(rendered.ids, self.context.tokens)
        history, miss = self.chat.begin_request(), None
        if not self.context.rewind(min(common, len(rendered.ids) - 1)):  # the last token must run, to give logits
            kind = "recurrent state" if self.context.model.recurrent else "sliding-window cache"
            miss = f"the {kind} cannot be rewound to token {common}"
        elif not held:
            miss = "the cache was empty"
        elif common < min(held, len(rendered.ids)):
            cause = "old turns left the context, so " if rendered.dropped else ""
            miss = f"{cause}the prompt differs from the {held} cached tokens at token {common}"

        seed = secrets.randbelow(2**31) if self.settings.seed in (None, -1) else self.settings.seed or 0
        start = self.decoder.push(b"".join(map(self.vocab.bytes_of, prefix)))
        self.decoder.stops = self.settings.stop
        prompt = Prompt(self.chat.requests, seed, rendered.text, rendered.ids, len(self.context.tokens), miss)
        prompt.dropped, prompt.prefix, prompt.prefix_ids, prompt.history = rendered.dropped, start, prefix, history
        prompt.thinking = not self.settings.raw and bool(reasoning.opener(rendered.text))
        self.host.emit(prompt, now=True)  # a crash in the prefill must not take the evidence with it
        for text in self.chat.prompter.idle_settings(self.settings) if self.request.messages else ():
            if text not in self.chat.told:
                self.chat.told.add(text)
                self.host.emit(Notice(text))
        if rendered.dropped:
            self.host.emit(Notice(f"The {rendered.dropped} oldest messages no longer fit in the context."))
        if self.request.messages and (lost := self.chat.prompter.unspellable(self.request.messages[-1].content)):
            codes = ", ".join(f"U+{ord(char):04X}" for char in lost[:8])
            self.host.emit(Notice(f"This model's vocabulary cannot spell {codes}, so the model does not see it whole."))
        return rendered.ids, seed

    def prefill(self, ids: list[int]) -> None:
        cached, started = len(self.context.tokens), self.now()
        for at in range(cached, len(ids), self.context.batch):
            if len(ids) - cached > self.context.most_outputs:
                self.host.emit(Progress("Reading the prompt", at - cached, len(ids) - cached), now=True)
            part = ids[at : at + self.context.batch]
            self.submit(part, int(at + len(part) == len(ids)), "prefill")
        self.context.synchronize()
        self.done.prefill_ms = round(self.now() - started, 3)

    def submit(self, tokens: list[int], outputs: int, phase: Phase) -> None:
        began = self.now()
        batches = self.chat.watch.submit(tokens, outputs, self.chat.requests, phase)
        self.send(batches)
        self.slow = self.now() - began > _NOTICEABLE_MS

    def send(self, batches: Callable[[], list[Batch]] = list, now: bool = False) -> None:
        """Tokens go with the batch after them, so that the parent wakes while sampling leaves a core idle."""
        taken, self.taken, stamp, vocab = self.taken, [], self.now(), self.vocab

        def describe() -> Iterator[Event]:
            for token, choice in taken:
                token.piece, token.non_finite = vocab.piece(choice.token), choice.non_finite
                token.logprob, token.entropy = round(choice.logprob, 5), round(choice.entropy, 5)
                for other, logprob, final, fate in choice.top:
                    text = vocab.bytes_of(other).decode(errors="backslashreplace")
                    token.top.append(Alternative(other, text, logprob, final, fate))
                yield token
            for batch in batches():
                batch.time = stamp
                yield batch

        self.host.emit(describe, now=now)

    def decode(self, sampler: Sampler, lookup: Lookup) -> FinishReason:
        context = self.context
        draft: list[int] = []
        if self.settings.max_tokens == 0:
            return "length"
        while True:
            # Each position is sampled as usual. A drafted token only saves the next call when the draw agrees with it.
            for accepted in range(len(draft) + 1):
                choice = sampler.sample(context.logits(accepted - len(draft) - 1))
                agreed = choice is not None and draft[accepted : accepted + 1] == [choice.token]
                finish = self.take(choice, agreed)
                if choice is None or finish or not agreed:
                    break
            if draft:
                lookup.report(len(draft), accepted + agreed)
                lookup.tokens += draft[:accepted]
                context.seek(len(context.tokens) - len(draft) + accepted)
            if choice is None or finish:
                return finish or "stop"
            if (room := context.size - len(context.tokens) - 1) < 0:
                return "context"
            lookup.tokens.append(choice.token)
            draft = lookup.propose()[:room] if lookup.most else []
            self.submit([choice.token, *draft], len(draft) + 1, "draft" if draft else "decode")

    def take(self, choice: Choice | None, drafted: bool) -> FinishReason | None:
        """Emit a sampled token, and say whether it ends the reply."""
        if choice is None:
            self.done.non_finite = True
            return "stop"
        stamp, vocab, decoder = self.now(), self.vocab, self.decoder
        data, ends = vocab.bytes_of(choice.token), vocab.ends_turn(choice.token)
        text = decoder.push(b"" if ends else data)
        token = Token(choice.token, None, data.hex(), text, stamp, decoder.pending.hex(), decoder.held, decoder.invalid)
        token.drafted = drafted
        self.taken.append((token, choice))
        self.sampled += 1
        if self.sampled == 1 or self.slow:
            self.send(now=True)
        if ends or decoder.stopped:
            return "stop"
        return "length" if self.sampled == self.settings.max_tokens else None
