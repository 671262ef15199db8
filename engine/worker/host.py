"""The context that serves requests. It is kept, with its cache, while the settings allow."""

import time
from dataclasses import replace

from tokenglass.configs import Settings
from tokenglass.configs.schema import SEEING, named
from tokenglass.engine.errors import ContextFull
from tokenglass.engine.events import Grown, Loaded, Notice
from tokenglass.engine.models.sources.naming import known_name
from tokenglass.engine.native import lib
from tokenglass.engine.request import Request
from tokenglass.engine.text.prompt import Prompter, Rendered
from tokenglass.engine.tiles import text_only
from tokenglass.engine.worker import offload, watch
from tokenglass.engine.worker.differences import differences
from tokenglass.engine.worker.drafter import Drafter
from tokenglass.engine.worker.growth import Growth
from tokenglass.engine.worker.lab import SIZING, Lab
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.resuming import Resuming
from tokenglass.engine.worker.sequence import PrefillPlan, Sequence


class Chat:
    def __init__(self, lab: Lab, model: Model, settings: Settings, began: float) -> None:
        self._lab, level = lab, watch.level(model.header, settings.watch)
        draft = lab.draft_model(settings)  # a wrong one is refused before anything is opened
        self.sequence = Sequence(model, settings, lab.cancelled, level, vision=lab.seeing(settings))
        self.prompter = Prompter(model.vocab, model.header.metadata, self.sequence.see)
        self.drafter = Drafter(self.sequence, draft, settings) if draft else None
        self._conversation: str | None = None
        self.growth = Growth(self.sequence, settings, self.drafter.sequence if self.drafter else None)
        self._loaded, self._told = _describe(self.sequence, settings, level), set[str]()
        self._loaded.title = known_name(settings.model or "", model.header)
        shaping = [getattr(settings, name) for name in (*SIZING, *SEEING, "checkpoints")], self._loaded.offload
        self.resuming = Resuming(
            self.sequence, lambda: (lab.identity(settings), self._loaded.build, shaping, lab.projector_stamp(settings))
        )
        self._loaded.load_ms = round((time.perf_counter() - began) * 1000, 1)

    def close(self) -> None:
        self.sequence.close()
        if self.drafter:
            self.drafter.close()

    def turn_to(self, conversation: str | None) -> None:
        """One conversation's text must not reach another's traces, which outlive its deletion and may be shared."""
        if self._conversation not in (None, conversation):
            self.sequence.forget()
        self._conversation = conversation

    def make_room(self, tokens: int) -> bool:
        """Let the context hold this many tokens, and say so if it grows for that. False if it cannot."""
        sequence = self.sequence
        size = sequence.size
        limit = self.growth.limit
        fits = self.growth.make_room(tokens)
        if sequence.size != size:
            grown = Grown(len(sequence.tokens), sequence.size, _cache_bytes(sequence), sequence.memory)
            self._loaded = self._loaded.after(grown)
            self._lab.emit(grown, now=True)
        if self.growth.limit != limit:
            self._lab.emit(Notice(f"There is no longer memory for the context to grow past {sequence.size} tokens."))
        return fits

    def announce(self, request: Request, notices: bool = True) -> Loaded:
        """Say what is loaded and, once each, where that is not what the request asks for."""
        settings, idle = request.settings, self.prompter.idle_settings(request.settings, request.messages)
        advice = self._lab.advice(settings)
        loaded = replace(self._loaded, special_tokens=self.prompter.markers(settings), advice=advice.values)
        loaded.context_limit = self.growth.limit
        self._lab.emit(loaded)
        for text in (*differences(self.sequence, settings, loaded), *idle, *advice.unfollowed(settings)):
            if notices and text not in self._told:
                self._told.add(text)
                self._lab.emit(Notice(text))
        return loaded

    def prepare(self, request: Request) -> tuple[Rendered, list[int], PrefillPlan]:
        """The prompt, the tokens at its end that belong to the reply, and how it would enter. This changes nothing."""
        sequence, vocab, settings = self.sequence, self.sequence.vocab, request.settings
        reuse = settings.reuse_context or request.history is not None
        prefix = request.prefix_ids or (vocab.encode(request.prefix) if request.prefix else [])
        limit = self.growth.limit
        if (ids := request.prompt_ids) is not None:
            if not 0 < len(ids) < limit:
                raise ContextFull(f"the prompt has {len(ids)} tokens and the context holds {limit}")
            own = ids[: -len(prefix)] if prefix and ids[-len(prefix) :] == prefix else ids
            rendered = Rendered(b"".join(map(vocab.bytes_of, text_only(own))).decode(errors="replace"), ids)
        else:
            rendered = self.prompter.fit(request.with_system(), settings, limit, len(prefix), self.growth.remedy)
            ids = self.prompter.aligned(rendered.ids, sequence.tokens) if reuse and not settings.raw else rendered.ids
            ids = (ids if len(ids) + len(prefix) < limit else rendered.ids) + prefix
        sequence.admit(ids)
        if (stops := request.boundaries) is None and sequence.checkpoints.most:
            chat = request.prompt_ids is None and not settings.raw
            tails = self.prompter.tails(request.with_system(), settings, rendered) if chat else []
            stops = [len(ids) - len(prefix) - tail for tail in tails]
        return rendered, prefix, sequence.plan(ids, reuse=reuse, dropped=bool(rendered.dropped), boundaries=stops or ())


class Host(Lab):
    @property
    def current(self) -> Chat | None:
        return self._context if isinstance(self._context, Chat) else None

    def following(self, request: Request) -> Request:
        """The request with the model's own defaults."""
        return request.advised(self.advice(request.settings).values)

    def chat(self, settings: Settings) -> Chat:
        began, settings = time.perf_counter(), self.advised(settings)
        key = [
            getattr(settings, name)
            for name in named("Offload", *SIZING, *SEEING, "threads", "watch", "checkpoints", "model_draft")
        ]
        return self.kept(key, settings, lambda model: Chat(self, model, settings, began))


def _cache_bytes(sequence: Sequence) -> int:
    return sum(device.cache for device in sequence.memory)


def _describe(sequence: Sequence, settings: Settings, level: str) -> Loaded:
    header, memory = sequence.model.header, sequence.memory
    return Loaded(
        name=header.name,
        source=str(header.path.absolute()),
        fingerprint=header.fingerprint,
        architecture=header.architecture,
        quantisation=header.quantisation,
        size=header.size,
        build=lib.build(),
        context=sequence.size,
        threads=sequence.threads,
        batch=sequence.batch,
        ubatch=sequence.ubatch,
        flash_attn=sequence.flash_attn,
        watch="embeddings" if level == "start" else level,
        watch_ends=level == "start",
        kv_bytes=_cache_bytes(sequence),
        offload=offload.obtained(sequence.model, settings),
        memory=memory,
        adapters=[adapter.fingerprint for adapter, _ in sequence.model.adapters],
        has_template=bool(header.metadata.get("tokenizer.chat_template")),
        enders=[sequence.vocab.piece(token) for token in sequence.vocab.end_tokens],
    )
