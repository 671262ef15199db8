"""What a job is given: one model and one context at a time, opened as it asks for them. See `Backend.call`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from tokenglass.configs import InputError, Settings, forms, per_model
from tokenglass.configs.schema import ADAPTING, THREADS, VISION_SETTINGS
from tokenglass.engine.errors import DoesNotFit, Interrupted, OutOfMemory
from tokenglass.engine.events import Event, Later, Notice, Progress
from tokenglass.engine.models.advice import Recommended, recommended, with_saved
from tokenglass.engine.models.gguf.header import Header, Tensor, read_header
from tokenglass.engine.models.sources import ollama
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.native import hardware
from tokenglass.engine.native.context import DEFAULT_CONTEXT
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.table import Table
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.worker import fit, offload
from tokenglass.engine.worker.companions import DRAFT_MODEL, PROJECTOR, Companions
from tokenglass.engine.worker.known_projectors import KnownProjectors
from tokenglass.engine.worker.model import Model, open_table
from tokenglass.engine.worker.model_draft import require_same_vocabulary
from tokenglass.engine.worker.placement import Placement, PlacementPlanner
from tokenglass.engine.worker.sequence import Sequence
from tokenglass.engine.worker.stamp import stamp
from tokenglass.engine.worker.vision import ImageStore, Vision

__all__ = ["SIZING", "Lab", "Table", "Vocab", "values_of"]  # diagnostics may not import from engine.native

T = TypeVar("T")

# The settings that decide the size of a context's buffers, and those that take effect when a model is loaded.
SIZING = ("context", "batch", "ubatch", "flash_attn", "cache_type_k", "cache_type_v", "swa_full", "kv_offload")
_LOADING = ("mmap", "mlock", "lora", "override_kv", "cpu_moe", "n_cpu_moe", "override_tensor")
_LARGE_CONTEXT = 16384  # from here on, check that the cache fits before allocating it


class Emit(Protocol):
    """Sends an event to the parent: `now`, or else with the next group."""

    def __call__(self, event: Event | Later, now: bool = False) -> None: ...


class Lab:
    """Opens models and contexts for jobs, and keeps the latest of each for as long as the same one is asked for.

    Opening a model or a context closes the one before. Using a closed one raises, and never reaches llama.cpp.
    """

    def __init__(self, emit: Emit, cancelled: Callable[[], bool] = lambda: False) -> None:
        self.emit = emit
        self.cancelled = cancelled
        self.memo: dict[Any, Any] = {}  # for jobs to keep results between calls
        self.images = ImageStore()
        self._headers: dict[object, tuple[Header, object]] = {}  # each with the stamp that its files had
        self._advice: dict[object, Recommended] = {}
        self._projectors = KnownProjectors(self.header, self.progress, emit)
        self.planner = PlacementPlanner(self.header, self._projectors)

        # What is open. A key holds all that would make a difference to it.
        self._model: Model | None = None
        self._model_key: object = None
        self._devices: list[Device] = []  # with the memory that was free before the model was loaded
        self._companions = Companions()
        self._companions_key: object = None
        self._context: Any = None
        self._context_key: object = None
        self._vision: Vision | None = None
        self._vision_key: object = None
        self._draft_model: Model | None = None

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        """Report how far a job is. It raises Interrupted if the job has been cancelled."""
        if self.cancelled():
            raise Interrupted
        self.emit(Progress(label, done, total), now=done == 0)

    # The model's file

    def header(self, settings: Settings) -> Header:
        """Find, download or convert the model, and read its header, with --override-kv applied."""
        if not settings.model:
            raise InputError("no model was given: pass -m MODEL, or see `tokenglass models`")
        key = (settings.model, settings.override_kv)
        if key in self._headers:
            header, earlier_stamp = self._headers[key]
            if earlier_stamp == stamp(header.files):
                return header
        header = read_header(resolve(settings.model, self.progress))
        header = replace(header, metadata=header.metadata | forms.overrides(*settings.override_kv))
        self._headers[key] = (header, stamp(header.files))
        return header

    def advice(self, settings: Settings) -> Recommended:
        """The defaults that come with the model, and those that the user saved for it."""
        header = self.header(settings)
        saved_files = per_model.files() if settings.takes_saved and settings.model_defaults else []
        key = (settings.model, settings.override_kv, stamp([*header.files, *saved_files]))
        if key not in self._advice:
            advice = recommended(settings.model or "", header)
            self._advice[key] = with_saved(advice, header) if saved_files else advice
        return self._advice[key]

    def advised(self, settings: Settings) -> Settings:
        """The settings with the model's own defaults. Whatever opens a model or a context applies them."""
        if settings.model_defaults:
            settings = settings.advised(self.advice(settings).values)
        return self.planner.with_micro_batch_for_images(settings)

    def sized_for(self, settings: Settings, tokens: int) -> Settings:
        """The settings with a context that holds this many tokens, up to the trained length, unless -c is given."""
        trained = self.header(settings).get("context_length", 0)
        if self.advised(settings).context is not None:
            return settings
        size = min(tokens, trained)
        return settings.changed(context=size) if size > DEFAULT_CONTEXT else settings

    def identity(self, settings: Settings) -> object:
        """A value that changes when the model does or its file is replaced, for the key of whatever is kept."""
        settings = self.advised(settings)
        return self._files_stamp(settings), tuple(values_of(settings, ADAPTING))

    def _files_stamp(self, settings: Settings) -> object:
        """The stamp of the model's files and its adapters'."""
        files = list(self.header(settings).files)
        for lora in settings.lora:
            file, _scale = forms.adapter(lora)
            files.append(Path(file))
        return stamp(files)

    @contextmanager
    def vocabulary(self, settings: Settings) -> Iterator[Vocab]:
        """The vocabulary without the weights."""
        header = self.header(settings)
        with ollama.explain_own_layout(header), Vocab.open(header.path, settings) as vocab:
            yield vocab

    def weights(self, tensor: Tensor) -> Table:
        """A tensor's values, read from its file."""
        return open_table(tensor)

    # Models

    def model(self, settings: Settings) -> Model:
        """The open model if it was loaded with these settings. Otherwise all is closed, and it is loaded anew."""
        settings = self.advised(settings)
        header = self.header(settings)
        devices_in_use = self._model.devices if self._model else []
        devices = hardware.offload_devices(settings, devices_in_use)
        told_to_use_no_device = bool(settings.device) and not devices
        tensor_split = None if told_to_use_no_device else settings.tensor_split
        key = (
            self._files_stamp(settings),
            values_of(settings, _LOADING),
            tensor_split,
            _offload_key(devices, settings),
        )
        companions_key = self.planner.companions_key(settings, devices)
        has_other_companions = companions_key != self._companions_key
        if self._model and key == self._model_key and has_other_companions:
            self._make_room_for_companions(self._model, settings)
        must_load = self._model is None or key != self._model_key
        if must_load:
            self.close()
            self._load_model(header, devices, tensor_split, settings)
            self._model_key = key
        if must_load or has_other_companions:
            self._companions_key = companions_key
            for role in self._companions.left_on_cpu:
                self.emit(Notice(f"The {role} runs on the CPU: no device has room for it beside the model."))
        assert self._model
        return self._model

    def _load_model(self, header: Header, devices: list[Device], tensor_split: str | None, settings: Settings) -> None:
        self._devices = hardware.refreshed(devices)  # what was just closed has freed some memory
        on_cpu_alone = Placement(Companions(), room=[], layers=0)  # which needs no projector measured
        self._companions, room, layers = self.planner.place(settings, self._devices) if devices else on_cpu_alone
        with self._allocating(settings):
            self._model = Model(header, room, layers, tensor_split, self._report_loading, settings)

    def emptied_devices(self, settings: Settings) -> list[Device]:
        """Close all that is open, and give the devices with the memory that is then free for the model's layers."""
        settings = self.advised(settings)
        devices = hardware.offload_devices(settings, self._model.devices if self._model else [])
        self.close()
        devices = hardware.refreshed(devices)
        return self.planner.place_companions(settings, devices).room_left(devices)

    def _report_loading(self, share: float) -> bool:
        """Emit how much of the model is loaded, and say whether to go on."""
        self.emit(Progress("Loading the model", round(share * 100), 100, loading_model=True), now=share == 0)
        return not self.cancelled()

    # The draft model and the projector

    def _make_room_for_companions(self, model: Model, settings: Settings) -> None:
        """Plan for other companions, and close the model if its layers would now go elsewhere."""
        self._companions = self.planner.place_companions(settings, self._devices)
        if settings.gpu_layers != "auto":
            return
        room = self._companions.room_left(self._devices)
        layers = offload.obtained(model, settings).layers
        as_loaded = offload.estimate(model.header, model.devices, layers, settings)
        if not offload.holds(room, as_loaded) or offload.wanted_layers(model.header, room, settings) != layers:
            self.close()

    @property
    def projector_device(self) -> Device | None:
        """Where the open model's projector is planned to go, if that is not the CPU."""
        return self._companions.device_for(PROJECTOR, self._devices)

    def draft_model(self, settings: Settings) -> Model | None:
        """The model of -md, beside the open one."""
        header = self.planner.draft_header(settings)
        device = self._companions.device_for(DRAFT_MODEL, self._devices)
        devices = [device] if device else []
        if self._draft_model and (self._draft_model.header is not header or self._draft_model.devices != devices):
            self._draft_model.close()
            self._draft_model = None
        if not header or not self._model:
            return None
        if not self._draft_model:
            self.progress("Loading the draft model")
            self._draft_model = Model(
                header, devices, offload.layer_count(header), tensor_split=None, progress=lambda _: not self.cancelled()
            )
        require_same_vocabulary(self._model, self._draft_model)
        return self._draft_model

    def expect_images(self, settings: Settings) -> None:
        """Plan this model for images from now on. If it has no projector, the first image says so."""
        try:
            self.projector(settings)
        except InputError:
            return
        self.planner.expect_images(settings)
        if self._model and self._companions_key != self.planner.companions_key(settings, self._devices):
            self.close_context()  # so that the next one is planned anew

    def projector(self, settings: Settings) -> Path:
        """Find, download or convert the model's projector. Raises Unsupported if it has none."""
        return self._projectors.find(settings)

    def projector_stamp(self, settings: Settings) -> object:
        """The stamp of the projector that was given or has been found, if any. This looks for none."""
        path = self._projectors.known_path(settings)
        return stamp([path]) if path else None

    def vision_loader(self, settings: Settings) -> Callable[[], Vision]:
        """A function that gives one context its projector, which is loaded only when the first image needs it."""
        return cache(partial(self._open_vision, settings))

    def _open_vision(self, settings: Settings) -> Vision:
        """The open projector if it was loaded with these settings, or else a new one."""
        assert self._model
        path = self.projector(settings)
        file_stamp = stamp([path])
        device = self.projector_device
        key = (file_stamp, device, values_of(settings, (*VISION_SETTINGS, *THREADS, "flash_attn")))
        if self._vision is None or key != self._vision_key:
            self._close_vision()
            self.progress("Loading the projector")
            self._vision = Vision(read_header(path), file_stamp, self._model, settings, self.images, device)
            self._vision_key = key
        return self._vision

    def _close_vision(self) -> None:
        if self._vision:
            self._vision.close()
        self._vision = None

    # Contexts

    @contextmanager
    def sequence(self, settings: Settings, *, watch: str = "off", read_graph: bool = False) -> Iterator[Sequence]:
        """A new context, which has served nothing. It is closed after the block. See `Sequence` for the options."""
        settings = self.advised(settings)

        def make(model: Model) -> Sequence:
            vision = self.vision_loader(settings)
            return Sequence(model, settings, self.cancelled, watch=watch, read_graph=read_graph, vision=vision)

        unique_key = object()
        sequence = self.keep_context(unique_key, settings, make)
        try:
            yield sequence
        finally:
            if self._context is sequence:
                self.close_context()

    def keep_context(self, key: object, settings: Settings, make: Callable[[Model], T]) -> T:
        """The context that `make` gives, which is anything with a `close` method.

        It is kept for later calls, and made anew when `key` or the model changes.
        """
        settings = self.advised(settings)
        context_key = (key, self.identity(settings), values_of(settings, _LOADING))
        if context_key != self._context_key:
            model = self.model(settings)
            self.close_context()
            _require_memory_for_cache(model, settings)
            with self._allocating(settings):
                self._context = make(model)
            self._context_key = context_key
        return cast(T, self._context)

    @contextmanager
    def _allocating(self, settings: Settings) -> Iterator[None]:
        """Explain a failure to open a model or a context: as a cancel, or with advice on what would fit."""
        try:
            yield
        except OutOfMemory as error:
            self.close()
            devices = hardware.offload_devices(settings)
            advice = fit.what_fits(self.header(settings), devices, settings, self._companions)
            raise OutOfMemory(f"{error}; {advice}") from None
        except InputError:
            if self.cancelled():  # llama.cpp reports a stopped load as a failed one
                raise Interrupted from None
            raise

    def close_context(self) -> None:
        if self._context:
            self._context.close()
        self._context = None
        self._context_key = None

    def close(self) -> None:
        """Close all that is open, each thing before what it depends on."""
        self.close_context()
        self._close_vision()
        if self._draft_model:
            self._draft_model.close()
        if self._model:
            self._model.close()
        self._draft_model = None
        self._model = None


def values_of(settings: Settings, names: Iterable[str]) -> list[Any]:
    """The values of these settings, for a key."""
    return [getattr(settings, name) for name in names]


def _offload_key(devices: list[Device], settings: Settings) -> object:
    """All that decides which layers go where. Under -ngl auto, the size of the context does too."""
    if not devices:
        return None
    sizing = values_of(settings, SIZING) if settings.gpu_layers == "auto" else []
    return [device.name for device in devices], settings.gpu_layers, sizing


def _require_memory_for_cache(model: Model, settings: Settings) -> None:
    """Refuse a large context whose cache would not fit in this machine's memory."""
    if settings.context is None or not model.generates:
        return
    asks_for_trained_length = settings.context == 0
    if asks_for_trained_length or settings.context >= _LARGE_CONTEXT:
        layers = offload.obtained(model, settings).layers
        shortage = fit.why_cache_cannot_fit(model.header, model.devices, layers, settings)
        if shortage:
            raise DoesNotFit(shortage)
