"""A llama.cpp context: one sequence's cache, and the calls that fill, rewind and read it."""

import ctypes
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.engine.errors import Crashed, InternalError, OutOfMemory
from tokenglass.engine.events import Memory
from tokenglass.engine.native.graph import Floats, Reader, Tap, floats_at
from tokenglass.engine.native.lib import INT, POINTER, captured, ggml, llama, type_id
from tokenglass.engine.native.model import Weights, buffers, failure
from tokenglass.engine.system.machine import usable_cores

MOST_OUTPUTS = 32  # rows of logits per call, so that memory never grows with context x vocabulary
DEFAULT_CONTEXT, DEFAULT_BATCH = 4096, 512
FLASH = {"auto": -1, "off": 0, "on": 1}
_ROPE = {"auto": -1, "none": 0, "linear": 1, "yarn": 2}
_ROPE_FIELDS = [name for name in SPECS if name.startswith(("rope_freq_", "yarn_"))]  # named as llama.cpp names them
_UNREWINDABLE = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_SCHEDULER = "_ZNK13llama_context9get_schedEv"  # llama_context::get_sched, which the C API does not offer
_FAILURES = {-1: (InternalError, "invalid batch"), -2: (OutOfMemory, "out of memory"), 1: (Crashed, "cache full")}
_logits_address = ggml("llama_get_logits_ith", POINTER, POINTER, INT)


def parameters(model: Weights, settings: Settings) -> Any:
    """llama_context_params for these settings."""
    params = llama.llama_context_default_params()
    trained = model.trained_context or DEFAULT_CONTEXT
    params.n_ctx = min(DEFAULT_CONTEXT, trained) if settings.context is None else settings.context or trained
    params.n_batch = settings.batch or max(DEFAULT_BATCH, settings.ubatch or 0)
    params.n_ubatch = min(settings.ubatch or DEFAULT_BATCH, params.n_batch)
    params.n_threads = params.n_threads_batch = settings.threads or usable_cores()
    params.flash_attn_type = FLASH[settings.flash_attn]
    params.type_k, params.type_v = type_id(settings.cache_type_k), type_id(settings.cache_type_v)
    params.op_offload, params.offload_kqv = bool(model.devices), bool(model.devices) and settings.kv_offload
    params.swa_full = settings.swa_full
    params.rope_scaling_type = _ROPE[settings.rope_scaling]
    for name in _ROPE_FIELDS:
        if (value := getattr(settings, name)) is not None:
            setattr(params, name, value)
    if settings.rope_scale and settings.rope_freq_scale:
        raise InputError("--rope-scale is the inverse of --rope-freq-scale: give only one of them")
    params.rope_freq_scale = 1 / settings.rope_scale if settings.rope_scale else params.rope_freq_scale
    params.no_perf = True
    return params


class Context:
    def __init__(self, model: Weights, settings: Settings, *, read_graph: bool = False) -> None:
        self.model = model
        self._params = params = parameters(model, settings)
        params.n_outputs_max = min(MOST_OUTPUTS, params.n_batch)
        self.tap = Tap() if read_graph else None
        if self.tap:
            params.cb_eval = self.tap.callback
        self._copies_inputs = False
        self._allocate(params.n_ctx)

        self.batch: int = llama.llama_n_batch(self.pointer)
        self.ubatch: int = llama.llama_n_ubatch(self.pointer)
        params.n_batch = self.batch  # llama.cpp caps both at the context, and they must not grow with it
        params.n_ubatch = self.ubatch
        self.threads: int = params.n_threads
        self.most_outputs = min(MOST_OUTPUTS, self.batch)
        refused = any(re.search(r"flash.att.*(disabled|forcing off)", line.text, re.IGNORECASE) for line in self.log)
        self.flash_attn = settings.flash_attn != "off" and not refused
        self._batch = llama.llama_batch_init(self.batch, 0, 1)
        self._ids, self._positions, self._wanted = self._batch.token, self._batch.pos, self._batch.logits
        for index in range(self.batch):
            self._batch.n_seq_id[index], self._batch.seq_id[index][0] = 1, 0

    def _allocate(self, size: int) -> None:
        self._params.n_ctx = size
        with captured(quiet=self.model.simulated) as self.log:
            self.pointer = self.model.create(self._params)
        if not self.pointer:
            raise failure("create a context with these settings", self.log)
        self.size: int = llama.llama_n_ctx(self.pointer)
        self._cache = llama.llama_get_memory(self.pointer)
        if self._copies_inputs:
            self.copy_inputs()

    def resize(self, size: int) -> None:
        """Move the cache into a new context of `size` tokens, or of the old size if that cannot be allocated.

        The old context is freed first, so a device never holds both. Meanwhile the cache waits in host memory.
        """
        used = self.used()
        state = self.state(whole=True)
        old_size = self.size
        llama.llama_free(self.pointer)
        for attempt in (size, old_size):
            with suppress(OutOfMemory, InputError):
                self._allocate(attempt)
                break
        else:
            raise OutOfMemory(f"there is no longer memory for a context of {old_size} tokens")
        if used and not (self._load(state, whole=True) and self.used() == used):
            raise Crashed(f"llama.cpp did not take back its cache of {used} positions in a new context")

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self.pointer)
        del self.pointer, self._cache, self._ids  # a later use raises, where llama.cpp would crash

    def used(self) -> int:
        """Positions in the cache, as llama.cpp reports them."""
        return int(llama.llama_memory_seq_pos_max(self._cache, 0)) + 1

    def oldest(self) -> int:
        return int(llama.llama_memory_seq_pos_min(self._cache, 0))

    def remove_from(self, position: int) -> bool:
        return bool(llama.llama_memory_seq_rm(self._cache, 0, position, -1))

    def clear(self) -> None:
        llama.llama_memory_clear(self._cache, True)

    def state(self, whole: bool = False) -> bytearray:
        """A copy of the `whole` cache, or of what cannot be rewound: the recurrent state, or the sliding window."""
        data = bytearray(llama.llama_state_seq_get_size_ext(self.pointer, 0, flags := 0 if whole else _UNREWINDABLE))
        buffer = (ctypes.c_uint8 * len(data)).from_buffer(data)
        written = llama.llama_state_seq_get_data_ext(self.pointer, buffer, len(data), 0, flags)
        return data if written else bytearray()

    def restore(self, state: bytearray | memoryview, length: int, whole: bool = False) -> bool:
        """Go back to the `length` tokens that the cache held at `state`."""
        return self._load(state, whole) and self.remove_from(length) and self.used() == length

    def _load(self, state: bytearray | memoryview, whole: bool) -> bool:
        buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
        flags = 0 if whole else _UNREWINDABLE
        return bool(llama.llama_state_seq_set_data_ext(self.pointer, buffer, len(state), 0, flags))

    def pause_tap(self, paused: bool) -> None:
        """Paused, the graph never calls Python. Each new graph gets the tap anew, so call this each time."""
        assert self.tap
        self.tap.paused, switch = paused, paused or self.tap.paused
        if switch and hasattr(llama._lib, _SCHEDULER):  # otherwise the tap is called, and wants nothing
            attach = ggml("ggml_backend_sched_set_eval_callback", None, POINTER, POINTER, POINTER)
            attach(ggml(_SCHEDULER, POINTER, POINTER)(self.pointer), None if paused else self.tap.callback, None)

    def subscribe(self, nodes: Iterable[str], read: Reader) -> None:
        """From now on, `read` gets the name and rows of each of these graph nodes."""
        assert self.tap
        self.tap.subscribe(nodes, read)

    def memory(self) -> list[Memory]:
        """What llama.cpp allocated on each device."""
        found = {name: Memory(name) for name in ("CPU", *(device.name for device in self.model.devices))}
        for device, kind, count in self.model.buffers + buffers(self.log, self.model.devices):
            part = {"model": "weights", "LoRA": "weights", "KV": "cache", "RS": "cache"}.get(kind, "compute")
            setattr(found[device], part, getattr(found[device], part) + count)
        return list(found.values())

    def decode(self, tokens: Sequence[int], start: int, outputs: int, cancelled: Callable[[], bool]) -> bool:
        """One call from position `start`, with logits for the last `outputs` tokens. False if it was cancelled."""
        count = self._batch.n_tokens = len(tokens)
        assert count <= self.batch
        for index, token in enumerate(tokens):
            self._ids[index], self._positions[index] = token, start + index
            self._wanted[index] = index >= count - outputs
        return self._run(self._batch, start, cancelled)

    def decode_rows(
        self, rows: Floats, positions: NDArray[np.int32], causal: bool, outputs: int, cancelled: Callable[[], bool]
    ) -> bool:
        """`decode` for embeddings. `positions` has a row for each section of RoPE."""
        rows, positions, own = np.array(rows, order="C"), np.ascontiguousarray(positions), self._batch
        assert len(rows) <= (self.batch if causal else self.ubatch)
        for index in range(len(rows)):
            self._wanted[index] = index >= len(rows) - outputs
        values, places = (np.ctypeslib.as_ctypes(each.reshape(-1)) for each in (rows, positions))
        batch = llama.llama_batch(len(rows), None, values, places, own.n_seq_id, own.seq_id, own.logits)
        try:
            llama.llama_set_causal_attn(self.pointer, causal)
            with self.tap.reading_inputs() if self.tap else nullcontext():
                return self._run(batch, int(positions[0, 0]), cancelled)
        finally:
            llama.llama_set_causal_attn(self.pointer, True)

    def _run(self, batch: Any, start: int, cancelled: Callable[[], bool]) -> bool:
        count = batch.n_tokens
        if count > MOST_OUTPUTS:  # short calls end soon by themselves, and are spared a Python call per node
            abort = llama.ggml_abort_callback(lambda _: cancelled())  # the name keeps it alive
            llama.llama_set_abort_callback(self.pointer, abort, None)
        status = llama.llama_decode(self.pointer, batch)
        if count > MOST_OUTPUTS:
            llama.llama_set_abort_callback(self.pointer, llama.ggml_abort_callback(), None)
        if self.tap and (error := self.tap.error):
            self.tap.error = None
            raise error
        if status not in (0, 2):
            kind, cause = _FAILURES.get(status, (Crashed, "compute failed"))
            raise kind(f"llama_decode returned {status} ({cause}) for {count} tokens at position {start}")
        return not status

    def logits(self, index: int = -1) -> Floats:
        """The logits after token `index` of the last call: a view that the next call overwrites."""
        address = _logits_address(self.pointer, index)
        if not address:
            raise InternalError(f"logits were read for token {index} of a call that gave it none")
        return floats_at(address, self.model.vocab.size)

    def copy_inputs(self) -> None:
        """Have llama.cpp copy out the first layer's input. It aborts on an architecture that does not offer this."""
        self._copies_inputs = True
        llama.llama_set_embeddings_layer_inp(self.pointer, 0, True)

    def copied_inputs(self, count: int) -> Floats:
        rows = llama.llama_get_embeddings_layer_inp(self.pointer, 0)
        return floats_at(ctypes.addressof(rows.contents), count * self.model.width).reshape(count, -1).copy()

    def synchronize(self) -> None:
        llama.llama_synchronize(self.pointer)
