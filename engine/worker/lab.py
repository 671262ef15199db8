"""What a job is given: one model and one context at a time, opened as it asks for them. See `Backend.call`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from tokenglass.configs import InputError, Settings, forms
from tokenglass.configs.schema import ADAPTING, SEEING
from tokenglass.engine.errors import Interrupted, OutOfMemory
from tokenglass.engine.events import Event, Later, Notice, Progress
from tokenglass.engine.models.advice import Recommended, recommended
from tokenglass.engine.models.gguf.header import Header, Tensor, read_header
from tokenglass.engine.models.sources import ollama, projectors
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.native.context import DEFAULT_CONTEXT
from tokenglass.engine.native.graph import Table
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.drafter import require_same_vocabulary
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.sequence import Sequence
from tokenglass.engine.worker.vision import Gallery, Vision

__all__ = ["SIZING", "Lab", "Vocab"]
T = TypeVar("T")
SIZING = ("context", "batch", "ubatch", "flash_attn", "cache_type_k", "cache_type_v", "swa_full", "kv_offload")
_LOADING = ("mmap", "mlock", "lora", "override_kv", "cpu_moe", "n_cpu_moe", "override_tensor")
_LARGE_CONTEXT = 16384  # from here on, check that the cache fits before allocating it


class Emit(Protocol):
    def __call__(self, event: Event | Later, now: bool = False) -> None: ...


class Lab:
    """Opening a model or a context closes the one before. Using a closed one raises, and never reaches llama.cpp."""

    def __init__(self, emit: Emit, cancelled: Callable[[], bool] = lambda: False) -> None:
        self.emit, self.cancelled = emit, cancelled
        self.memo: dict[Any, Any] = {}  # for jobs to keep results between calls
        self._headers: dict[object, tuple[Header, object]] = {}
        self._advice: dict[object, Recommended] = {}
        self._model: Model | None = None
        self._context: Any = None
        self._model_key: object = None
        self._context_key: object = None
        self._draft: Model | None = None
        self.gallery = Gallery()
        self._projectors: dict[object, Path] = {}
        self._vision: tuple[object, Vision] | None = None

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        if self.cancelled():
            raise Interrupted
        self.emit(Progress(label, done, total), now=done == 0)

    def header(self, settings: Settings) -> Header:
        """Find, download or convert the model, and read its header."""
        if not settings.model:
            raise InputError("no model was given: pass -m MODEL, or see `tokenglass models`")
        header, stamp = self._headers.get(key := (settings.model, settings.override_kv), (None, None))
        if header is None or stamp != _stamp(header.files):
            header = read_header(resolve(settings.model, self.progress))
            header = replace(header, metadata=header.metadata | forms.overrides(*settings.override_kv))
            self._headers[key] = header, _stamp(header.files)
        return header

    def advice(self, settings: Settings) -> Recommended:
        header = self.header(settings)
        if (key := (settings.model, settings.override_kv, _stamp(header.files))) not in self._advice:
            self._advice[key] = recommended(settings.model or "", header)
        return self._advice[key]

    def advised(self, settings: Settings) -> Settings:
        """With the model's own defaults. Whatever opens a model or a context applies them."""
        return settings.advised(self.advice(settings).values) if settings.model_defaults else settings

    def sized_for(self, settings: Settings, tokens: int) -> Settings:
        """With a context that holds this many tokens, up to the trained length, unless -c is given."""
        trained = self.header(settings).get("context_length", 0)
        if self.advised(settings).context is None and min(tokens, trained) > DEFAULT_CONTEXT:
            return settings.changed(context=min(tokens, trained))
        return settings

    def identity(self, settings: Settings) -> object:
        """It changes when the model does or its file is replaced, so it belongs in the key of whatever is kept."""
        settings = self.advised(settings)
        return self._files(settings), tuple(getattr(settings, name) for name in ADAPTING)

    def _files(self, settings: Settings) -> object:
        return _stamp([*self.header(settings).files, *(Path(forms.adapter(each)[0]) for each in settings.lora)])

    @contextmanager
    def vocabulary(self, settings: Settings) -> Iterator[Vocab]:
        """The vocabulary without the weights."""
        with ollama.explaining(header := self.header(settings)), Vocab.open(header.path, settings) as vocab:
            yield vocab

    def weights(self, tensor: Tensor) -> Table:
        return Table(tensor.file, tensor.offset, tensor.nbytes, tensor.shape, tensor.type)

    def model(self, settings: Settings) -> Model:
        settings = self.advised(settings)
        header, devices = self.header(settings), hardware.chosen(settings, self._model.devices if self._model else ())
        sizing = [getattr(settings, name) for name in SIZING if settings.gpu_layers == "auto"]
        split = settings.tensor_split if devices or not settings.device else None
        loading = self._files(settings), [getattr(settings, name) for name in _LOADING]
        key = (loading, split, devices and ([d.name for d in devices], settings.gpu_layers, sizing))
        if self._model is None or key != self._model_key:
            self.close()
            devices = hardware.refreshed(devices)
            layers = offload.wanted_layers(header, devices, settings)

            def report(share: float) -> bool:
                self.emit(Progress("Loading the model", round(share * 100), 100, loading_model=True), now=share == 0)
                return not self.cancelled()

            with self._allocating(settings):
                self._model, self._model_key = Model(header, devices, layers, split, report, settings), key
        return self._model

    def projector(self, settings: Settings) -> Path:
        """Find, download or convert the model's projector. Raises Unsupported if it has none."""
        if settings.mmproj:
            return Path(settings.mmproj).expanduser().absolute()
        if not (path := self._projectors.get(settings.model)) or not path.exists():
            path, doubt = projectors.find(settings.model or "", self.header(settings), self.progress)
            self._projectors[settings.model] = path
            if doubt:
                self.emit(Notice(doubt))
        return path

    def projector_stamp(self, settings: Settings) -> object:
        """Of the projector that has been found, if any. This looks for none."""
        path = self.projector(settings) if settings.mmproj else self._projectors.get(settings.model)
        return _stamp([path]) if path else None

    def draft_model(self, settings: Settings) -> Model | None:
        """The model of -md, beside the open one and on its devices."""
        header = self.header(Settings(model=settings.model_draft)) if settings.model_draft else None
        if self._draft and self._draft.header is not header:
            self._draft.close()
            self._draft = None
        if header and self._model and not self._draft:
            self.progress("Loading the draft model")
            layers = header.get("block_count", 0) + 1 if settings.gpu_layers != 0 else 0
            self._draft = Model(header, self._model.devices, layers, None, lambda _: not self.cancelled())
        if self._draft and self._model:
            require_same_vocabulary(self._model, self._draft)
        return self._draft

    def _open_vision(self, settings: Settings) -> Vision:
        assert self._model
        stamp = _stamp([path := self.projector(settings)])
        key = stamp, [getattr(settings, name) for name in (*SEEING, "threads", "flash_attn")]
        if not self._vision or self._vision[0] != key:
            self._close_vision()
            self.progress("Loading the projector")
            self._vision = key, Vision(read_header(path), stamp, self._model, settings, self.gallery)
        return self._vision[1]

    def seeing(self, settings: Settings) -> Callable[[], Vision]:
        """The projector for one context. It is loaded when the first image needs it."""
        return cache(partial(self._open_vision, settings))

    def _close_vision(self) -> None:
        if self._vision:
            self._vision[1].close()
        self._vision = None

    @contextmanager
    def sequence(self, settings: Settings, *, watch: str = "off", read_graph: bool = False) -> Iterator[Sequence]:
        """A new context, which has served nothing."""
        settings = self.advised(settings)
        make = partial(Sequence, settings=settings, cancelled=self.cancelled, watch=watch, read_graph=read_graph)
        opened = self.kept(object(), settings, partial(make, vision=self.seeing(settings)))
        try:
            yield opened
        finally:
            if self._context is opened:
                self.close_context()

    def kept(self, key: object, settings: Settings, make: Callable[[Model], T]) -> T:
        """The context that `make` gives, anything with a `close` method. It is made anew when `key` changes."""
        settings = self.advised(settings)
        if (key := (key, self.identity(settings), [getattr(settings, name) for name in _LOADING])) != self._context_key:
            model = self.model(settings)
            self.close_context()
            if model.generates and (settings.context == 0 or (settings.context or 0) >= _LARGE_CONTEXT):
                layers = offload.obtained(model, settings).layers
                if shortage := offload.host_shortage(model.header, model.devices, layers, settings):
                    raise InputError(shortage)
            with self._allocating(settings):
                self._context, self._context_key = make(model), key
        return cast(T, self._context)

    @contextmanager
    def _allocating(self, settings: Settings) -> Iterator[None]:
        try:
            yield
        except OutOfMemory as error:
            self.close()
            advice = offload.what_fits(self.header(settings), hardware.chosen(settings), settings)
            raise OutOfMemory(f"{error}; {advice}") from None
        except InputError:
            if self.cancelled():  # llama.cpp reports a stopped load as a failed one
                raise Interrupted from None
            raise

    def close_context(self) -> None:
        if self._context:
            self._context.close()
        self._context = self._context_key = None

    def close(self) -> None:
        self.close_context()
        self._close_vision()
        for model in filter(None, (self._draft, self._model)):
            model.close()
        self._model = self._draft = None


def _stamp(files: list[Path]) -> object:
    found = [(file, file.stat()) for file in files if file.exists()]
    return tuple((file, stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in found)
