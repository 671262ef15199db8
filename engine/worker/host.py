"""The context that serves requests. It is kept, with its cache, while the settings allow."""

import time
from dataclasses import replace
from typing import NamedTuple

from tokenglass.configs import EngineError, InputError, Settings, per_model
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import THREADS, VISION_SETTINGS, named
from tokenglass.engine.errors import CannotLoad, ContextFull
from tokenglass.engine.events import Grown, Loaded, Notice
from tokenglass.engine.models.sources.model_names import known_name
from tokenglass.engine.native import lib
from tokenglass.engine.request import Request
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.prompt import Prompter, Rendered
from tokenglass.engine.tiles import text_only
from tokenglass.engine.worker import offload, watch
from tokenglass.engine.worker.growth import Growth
from tokenglass.engine.worker.lab import SIZING, Lab, values_of
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.model_draft import ModelDrafter
from tokenglass.engine.worker.saved_state import SavedState
from tokenglass.engine.worker.sequence import PrefillPlan, Sequence
from tokenglass.engine.worker.unmet_settings import unmet_settings
from tokenglass.engine.worker.vision import needs_projector

# A change to one of these needs a new slot, as does one that needs the model loaded again.
_SLOT_SETTINGS = named("Offload", *SIZING, *VISION_SETTINGS, *THREADS, "watch", "checkpoints", "model_draft")


class PreparedPrompt(NamedTuple):
    rendered: Rendered
    prefix_ids: list[int]  # the tokens at its end that belong to the reply
    plan: PrefillPlan


class Slot:
    """A context that serves one request after another, with all that it keeps between them.

    `began` is when its loading began, by `time.perf_counter`.
    """

    def __init__(self, lab: Lab, model: Model, settings: Settings, began: float) -> None:
        self._lab = lab
        self._settings = settings
        watch_level = watch.resolve_level(model.header, settings.watch)
        draft_model = lab.draft_model(settings)  # a wrong one is refused before anything is opened
        self.sequence = Sequence(model, settings, lab.cancelled, watch=watch_level, vision=lab.vision_loader(settings))
        self.prompter = Prompter(model.vocab, model.header.metadata, self.sequence.image_ids)
        self.model_drafter = ModelDrafter(self.sequence, draft_model, settings) if draft_model else None
        if lab.projector_device:  # before the context can grow into its room
            self.sequence.vision()
        draft_sequence = self.model_drafter.sequence if self.model_drafter else None
        self.growth = Growth(self.sequence, settings, draft_sequence)
        self.saved_state = SavedState(self.sequence, self._state_key, self.make_room)
        self._conversation: str | None = None
        self._notices_given: set[str] = set()
        self._loaded = _describe(self.sequence, settings, watch_level)
        self._loaded.load_ms = round((time.perf_counter() - began) * 1000, 1)

    def close(self) -> None:
        self.sequence.close()
        if self.model_drafter:
            self.model_drafter.close()

    def announce(self, request: Request, *, notices: bool = True) -> Loaded:
        """Emit what is loaded and, once each, the `notices` of where that is not what the request asks for."""
        settings = request.settings
        idle_settings = self.prompter.idle_settings(settings, request.messages)
        advice = self._lab.advice(settings)
        loaded = replace(
            self._loaded,
            special_tokens=self.prompter.markers(settings),
            advice=advice.values,
            context_limit=self.growth.limit,
        )
        self._lab.emit(loaded)
        for text in (*unmet_settings(self.sequence, settings, loaded), *idle_settings, *advice.unfollowed(settings)):
            if notices and text not in self._notices_given:
                self._notices_given.add(text)
                self._lab.emit(Notice(text))
        return loaded

    def switch_to(self, conversation: str | None) -> None:
        """Serve this conversation from now on, and forget the text of another one.

        One conversation's text must not reach another's traces, which outlive its deletion and may be shared.
        """
        if self._conversation not in (None, conversation):
            self.sequence.forget()
        self._conversation = conversation

    def resume(self, request: Request, disk_cache: DiskCache | None) -> None:
        """Load the conversation's cache from disk, if that would save some of this request's prefill."""
        self.saved_state.restore(request.conversation, disk_cache, prompt_ids=lambda: self.prepare(request).plan.ids)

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

    def prepare(self, request: Request) -> PreparedPrompt:
        """A request's prompt, and how it would enter the cache. This changes nothing."""
        reuse = request.settings.reuse_context or request.history is not None
        prefix_ids = self._prefix_ids(request)
        if request.prompt_ids is None:
            rendered = self.prompter.fit(
                request.with_system(), request.settings, self.growth.limit, len(prefix_ids), self.growth.bound
            )
            ids = rendered.ids + prefix_ids
            if reuse and not request.settings.raw:
                # Where the cache holds the same text in other tokens, those are kept, if they fit.
                aligned_ids = self.prompter.aligned(rendered.ids, self.sequence.tokens) + prefix_ids
                if len(aligned_ids) < self.growth.limit:
                    ids = aligned_ids
        else:
            ids = request.prompt_ids
            rendered = self._render_ids(ids, prefix_ids)
        self.sequence.check_images(ids)
        boundaries = self._boundaries(request, rendered, prompt_length=len(ids) - len(prefix_ids))
        plan = self.sequence.plan(ids, reuse=reuse, dropped=bool(rendered.dropped), boundaries=boundaries)
        return PreparedPrompt(rendered, prefix_ids, plan)

    def _prefix_ids(self, request: Request) -> list[int]:
        """The tokens with which the reply is to begin."""
        if request.prefix_ids:
            return request.prefix_ids
        return self.sequence.vocab.encode(request.prefix) if request.prefix else []

    def _render_ids(self, ids: list[int], prefix_ids: list[int]) -> Rendered:
        """A prompt that was given as tokens, with its text up to where the reply begins."""
        if not 0 < len(ids) < self.growth.limit:
            raise ContextFull(f"the prompt has {len(ids)} tokens and the context holds {self.growth.limit}")
        before_reply = ids
        if prefix_ids and ids[-len(prefix_ids) :] == prefix_ids:
            before_reply = ids[: -len(prefix_ids)]
        data = b"".join(map(self.sequence.vocab.bytes_of, text_only(before_reply)))
        return Rendered(data.decode(errors="replace"), ids)

    def _boundaries(self, request: Request, rendered: Rendered, prompt_length: int) -> list[int]:
        """The lengths at which a checkpoint is worth making, since later prompts are likely to share them."""
        if request.boundaries is not None:
            return request.boundaries
        from_template = request.prompt_ids is None and not request.settings.raw
        if not from_template or not self.sequence.checkpoints.most:
            return []
        tail_lengths = self.prompter.checkpoint_tails(request.with_system(), request.settings, rendered)
        return [prompt_length - tail_length for tail_length in tail_lengths]

    def _state_key(self) -> object:
        """All that the cache's values depend on. Its repr names a file, so another shape would orphan saved states."""
        settings = self._settings
        shaping = (values_of(settings, (*SIZING, *VISION_SETTINGS, "checkpoints")), self._loaded.offload)
        return (self._lab.identity(settings), self._loaded.build, shaping, self._lab.projector_stamp(settings))


class Host(Lab):
    """The lab as the engine's own jobs get it: its one context may also be a slot."""

    @property
    def open_slot(self) -> Slot | None:
        return self._context if isinstance(self._context, Slot) else None

    def slot(self, settings: Settings) -> Slot:
        """The open slot if it has these settings, or else a new one."""
        began = time.perf_counter()
        try:
            settings = self.advised(settings)
            key = values_of(settings, _SLOT_SETTINGS)
            return self.keep_context(key, settings, lambda model: Slot(self, model, settings, began))
        except InputError as error:
            self._tell_of_saved(settings)
            raise error if isinstance(error, CannotLoad) else CannotLoad(str(error)) from None
        except EngineError:
            self._tell_of_saved(settings)
            raise

    def slot_for(self, request: Request) -> Slot:
        """A slot with the request's settings, and with room for its images."""
        if needs_projector(request):
            self.expect_images(request.settings)
        return self.slot(request.settings)

    def _tell_of_saved(self, settings: Settings) -> None:
        """A user may have forgotten the settings that they once saved."""
        names = [name for name in named("Runtime", "Offload") if settings.comes_from(name, Origin.SAVED_FOR_MODEL)]
        if names:
            file = per_model.file_of(self.header(settings).fingerprint)
            self.emit(Notice(f"This load had {', '.join(names)} from {file}."), now=True)

    def advised_request(self, request: Request) -> Request:
        """The request with the model's own defaults."""
        return request.advised(self.advice(request.settings).values)


def _cache_bytes(sequence: Sequence) -> int:
    return sum(memory.cache for memory in sequence.memory)


def _describe(sequence: Sequence, settings: Settings, watch_level: str) -> Loaded:
    """The part of the Loaded event that is the same for every request."""
    header = sequence.model.header
    watches_only_start = watch_level == "start"
    return Loaded(
        name=header.name,
        title=known_name(settings.model or "", header),
        source=str(header.path.absolute()),
        fingerprint=header.fingerprint,
        architecture=header.architecture,
        quantisation=header.quantisation,
        size=header.size,
        build=lib.build(),
        context=sequence.size,
        threads=sequence.threads,
        threads_batch=sequence.threads_batch,
        batch=sequence.batch,
        ubatch=sequence.ubatch,
        flash_attn=sequence.flash_attn,
        watch="embeddings" if watches_only_start else watch_level,
        watch_ends=watches_only_start,
        kv_bytes=_cache_bytes(sequence),
        offload=offload.obtained(sequence.model, settings),
        memory=sequence.memory,
        adapters=[adapter.fingerprint for adapter, _ in sequence.model.adapters],
        has_template=bool(header.metadata.get("tokenizer.chat_template")),
        enders=[sequence.vocab.piece(token) for token in sequence.vocab.end_tokens],
    )
