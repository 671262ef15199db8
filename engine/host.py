"""The worker's state: one model and one context at a time, opened as jobs ask for them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.schema import Settings
from tokenglass.engine import offload, watch
from tokenglass.engine.events import Event, Later, Loaded, Notice, Progress, Step
from tokenglass.engine.models.header import Header, read_header
from tokenglass.engine.models.locate import resolve
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.native import lib
from tokenglass.engine.native.context import Cancelled, Context
from tokenglass.engine.native.model import Model, OutOfMemory
from tokenglass.engine.prompting import Prompter

_SIZING = ("context", "batch", "ubatch", "flash_attn", "cache_type_k", "cache_type_v")
_LARGE_CONTEXT = 16384  # from here on, check that the cache fits before allocating it
_REQUESTS_KEPT = 2


class Emit(Protocol):
    def __call__(self, event: Event | Later, now: bool = False) -> None: ...


@dataclass
class Chat:
    """A context that serves requests."""

    context: Context
    prompter: Prompter
    watch: watch.Watch
    loaded: Loaded
    requests: int = 0
    told: set[str] = field(default_factory=set)  # notices that need not come with every request
    _starts: list[int] = field(default_factory=list)  # where the latest requests begin in the journal

    def begin_request(self) -> list[Step]:
        """The calls that rebuild the present state: the last requests whole, and what older ones left in the cache."""
        journal = self.context.journal
        if len(self._starts) > _REQUESTS_KEPT:
            del self._starts[0]
            old, kept = self._starts[0], list[Step]()
            for step in journal[:old]:
                while kept and kept[-1].start >= step.start:
                    kept.pop()
                kept.append(step)
            journal[:old] = kept
            self._starts = [start - old + len(kept) for start in self._starts]
        self._starts.append(len(journal))
        self.requests += 1
        return list(journal)


class Host:
    """A job is a function that takes the host first. See `Engine.call`."""

    def __init__(self, emit: Emit, cancelled: Callable[[], bool] = lambda: False) -> None:
        self.emit, self.cancelled = emit, cancelled
        self.memo: dict[Any, Any] = {}  # for jobs to keep results between calls
        self.current: Chat | None = None
        self._headers: dict[str, tuple[Header, object]] = {}
        self._model: Model | None = None
        self._context: Any = None
        self._model_key: object = None
        self._chat_key: object = None

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        if self.cancelled():
            raise Cancelled
        self.emit(Progress(label, done, total), now=done == 0)

    def header(self, settings: Settings) -> Header:
        """Find, download or convert the model, and read its header."""
        if not settings.model:
            raise InputError("no model was given: pass -m MODEL, or see `tokenglass models`")
        header, stamp = self._headers.get(settings.model, (None, None))
        if header is None or stamp != _stamp(header):
            if header:  # the file was replaced, so whatever came from it is out of date
                self.close()
            header = read_header(resolve(settings.model, self.progress))
            self._headers[settings.model] = header, _stamp(header)
        return header

    def model(self, settings: Settings) -> Model:
        header, devices = self.header(settings), hardware.chosen(settings, self._model.devices if self._model else ())
        sizing = [getattr(settings, name) for name in _SIZING if settings.gpu_layers == "auto"]
        split = settings.tensor_split if devices or not settings.device else None
        key = (header.path, split, devices and ([d.name for d in devices], settings.gpu_layers, sizing))
        if self._model is None or key != self._model_key:
            self.close()
            devices = hardware.refreshed(devices)
            layers = offload.wanted_layers(header, devices, settings)

            def report(share: float) -> bool:
                self.emit(Progress("Loading the model", round(share * 100), 100), now=share == 0)
                return not self.cancelled()

            with self._allocating(settings):
                self._model = Model(header, devices, layers, split, progress=report)
            self._model_key = key
        return self._model

    def open(self, settings: Settings, make: Callable[[Model], Any]) -> Any:
        """Replace the context with what `make` returns: anything with a `close` method."""
        model = self.model(settings)
        self.close_context()
        if settings.context == 0 or (settings.context or 0) >= _LARGE_CONTEXT:
            layers = offload.obtained(model, settings).layers
            if shortage := offload.host_shortage(model.header, model.devices, layers, settings):
                raise InputError(shortage)
        with self._allocating(settings):
            self._context = make(model)
        return self._context

    def context(self, settings: Settings, *, tap: bool = False) -> Context:
        """A new context, which has served nothing."""
        context: Context = self.open(settings, lambda m: Context(m, settings, tap=tap, cancelled=self.cancelled))
        return context

    def chat(self, settings: Settings) -> Chat:
        """The context for these settings. It is kept, with its cache, while they allow."""
        began = time.perf_counter()
        key = (
            settings.model,
            settings.values("Offload"),
            [getattr(settings, n) for n in (*_SIZING, "threads", "watch")],
        )
        header = self.header(settings)
        if self.current is None or key != self._chat_key:
            level = watch.level(header, settings.watch)
            context = self.context(settings, tap=watch.needs_tap(header, level))
            loaded = _describe(context, settings, level)
            prompter = Prompter(context.model.vocab, header.metadata)
            loaded.special_tokens = prompter.markers(settings)
            self.current, self._chat_key = Chat(context, prompter, watch.Watch(context, level), loaded), key
            loaded.load_ms = round((time.perf_counter() - began) * 1000, 1)
            for text in _differences(context, settings, loaded):
                self.emit(Notice(text))
        return self.current

    @contextmanager
    def _allocating(self, settings: Settings) -> Iterator[None]:
        try:
            yield
        except OutOfMemory as error:
            self.close()
            advice = offload.what_fits(self.header(settings), hardware.chosen(settings), settings)
            raise EngineError(f"{error}; {advice}") from None
        except InputError:
            if self.cancelled():  # llama.cpp reports a stopped load as a failed one
                raise Cancelled from None
            raise

    def close_context(self) -> None:
        if self._context:
            self._context.close()
        self._context = self.current = None

    def close(self) -> None:
        self.close_context()
        if self._model:
            self._model.close()
        self._model = None


def _stamp(header: Header) -> object:
    return [(file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None for file in header.files]


def _describe(context: Context, settings: Settings, level: str) -> Loaded:
    header, memory = context.model.header, context.memory()
    return Loaded(
        name=header.name,
        source=str(header.path.absolute()),
        fingerprint=header.fingerprint,
        architecture=header.architecture,
        quantisation=header.quantisation,
        size=header.size,
        build=lib.build(),
        context=context.size,
        threads=context.threads,
        batch=context.batch,
        ubatch=context.ubatch,
        flash_attn=context.flash_attn,
        watch=level,
        kv_bytes=sum(device.cache for device in memory),
        offload=offload.obtained(context.model, settings),
        memory=memory,
    )


def _differences(context: Context, settings: Settings, loaded: Loaded) -> Iterator[str]:
    """Where what was obtained is not what was asked for."""
    if loaded.offload and loaded.offload.note:
        yield loaded.offload.note
    if not context.model.devices and (settings.rpc or settings.tensor_split):
        yield f"--rpc and --tensor-split have no effect with --device {settings.device}."
    if settings.context and settings.context != context.size:
        yield f"llama.cpp rounded the context from {settings.context} to {context.size}."
    if (settings.context or 0) > (trained := context.model.trained_context) > 0:
        yield f"The model was trained on {trained} tokens; replies may degrade beyond that."
    if settings.batch and settings.batch != context.batch:
        yield f"The batch is {context.batch}, not {settings.batch}: it cannot exceed the context."
    if settings.ubatch and settings.ubatch != context.ubatch:
        yield f"The micro-batch is {context.ubatch}, not {settings.ubatch}: it cannot exceed the batch."
    if settings.flash_attn == "on" and not context.flash_attn:
        yield "Flash attention was requested, but llama.cpp turned it off for this model."
