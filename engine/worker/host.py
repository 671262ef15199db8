"""The context that serves requests. It is kept, with its cache, while the settings allow."""

import time
from collections.abc import Iterator
from dataclasses import replace

from tokenglass.configs import Settings
from tokenglass.configs.schema import adapted, named
from tokenglass.engine.errors import ContextFull
from tokenglass.engine.events import Loaded, Notice
from tokenglass.engine.native import lib
from tokenglass.engine.request import Request
from tokenglass.engine.text.prompt import Prompter, Rendered
from tokenglass.engine.worker import offload, watch
from tokenglass.engine.worker.lab import SIZING, Lab
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.sequence import Plan, Sequence

_OUR_KEYS = ("general.sampling.", "tokenizer.chat_template")  # these are read here


class Chat:
    def __init__(self, lab: Lab, model: Model, settings: Settings, began: float) -> None:
        self._lab, level = lab, watch.level(model.header, settings.watch)
        self.sequence = Sequence(model, settings, lab.cancelled, level)
        self.prompter, self.close = Prompter(model.vocab, model.header.metadata), self.sequence.close
        self._loaded, self._told = _describe(self.sequence, settings, level), set[str]()
        self._loaded.load_ms = round((time.perf_counter() - began) * 1000, 1)

    def announce(self, request: Request, notices: bool = True) -> Loaded:
        """Say what is loaded and, once each, where that is not what the request asks for."""
        settings, idle = request.settings, self.prompter.idle_settings(request.settings, request.messages)
        advice = self._lab.advice(settings)
        loaded = replace(self._loaded, special_tokens=self.prompter.markers(settings), advice=advice.values)
        self._lab.emit(loaded)
        for text in (*_differences(self.sequence, settings, loaded), *idle, *advice.notices * settings.model_defaults):
            if notices and text not in self._told:
                self._told.add(text)
                self._lab.emit(Notice(text))
        return loaded

    def prepare(self, request: Request) -> tuple[Rendered, list[int], Plan]:
        """The prompt, the tokens at its end that belong to the reply, and how it would enter. This changes nothing."""
        sequence, vocab, settings = self.sequence, self.sequence.vocab, request.settings
        reuse = settings.reuse_context or request.history is not None
        prefix = request.prefix_ids or (vocab.encode(request.prefix) if request.prefix else [])
        if (ids := request.prompt_ids) is not None:
            if not 0 < len(ids) < sequence.size:
                raise ContextFull(f"the prompt has {len(ids)} tokens and the context holds {sequence.size}")
            own = ids[: -len(prefix)] if prefix and ids[-len(prefix) :] == prefix else ids
            rendered = Rendered(b"".join(map(vocab.bytes_of, own)).decode(errors="replace"), ids)
        else:
            rendered = self.prompter.fit(request.with_system(), settings, sequence.size, len(prefix))
            ids = self.prompter.aligned(rendered.ids, sequence.tokens) if reuse and not settings.raw else rendered.ids
            ids = (ids if len(ids) + len(prefix) < sequence.size else rendered.ids) + prefix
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
        key = [getattr(settings, name) for name in named("Offload", *SIZING, "threads", "watch", "checkpoints")]
        return self.kept(key, settings, lambda model: Chat(self, model, settings, began))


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
        kv_bytes=sum(device.cache for device in memory),
        offload=offload.obtained(sequence.model, settings),
        memory=memory,
        enders=[sequence.vocab.piece(token) for token in sequence.vocab.enders],
    )


def _differences(sequence: Sequence, settings: Settings, loaded: Loaded) -> Iterator[str]:
    """Where what was obtained is not what was asked for."""
    if settings.url:
        yield "url has no effect on an Engine, which runs a local model; `connect` gives an endpoint."
    if loaded.offload and loaded.offload.note:
        yield loaded.offload.note
    if settings.context and settings.context != sequence.size:
        yield f"llama.cpp rounded the context from {settings.context} to {sequence.size}."
    stretched = settings.rope_scale or settings.rope_freq_scale
    if (settings.context or 0) > (trained := sequence.model.trained_context) > 0 and not stretched:
        yield f"The model was trained on {trained} tokens; replies may degrade beyond that."
    if settings.batch and settings.batch != sequence.batch:
        yield f"The batch is {sequence.batch}, not {settings.batch}: it cannot exceed the context."
    if settings.ubatch and settings.ubatch != sequence.ubatch:
        yield f"The micro-batch is {sequence.ubatch}, not {settings.ubatch}: it cannot exceed the batch."
    if settings.flash_attn == "on" and not sequence.flash_attn:
        yield "Flash attention was requested, but llama.cpp turned it off for this model."
    model = sequence.model
    if unused := [key for key in model.unused_overrides if not key.startswith(_OUR_KEYS)]:
        yield f"--override-kv has no effect on what llama.cpp never reads: {', '.join(unused)}."
    if model.unlocked:
        yield "--mlock could not lock the weights in memory: raise the limit with `ulimit -l`."
    if settings.swa_full and not model.window:
        yield "--swa-full has no effect: this model has no sliding window."
    if (roped := [name for name in adapted(settings) if name.startswith(("rope", "yarn"))]) and not model.roped:
        yield f"This model has no RoPE, so these have no effect: {', '.join(roped)}."
