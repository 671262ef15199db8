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
from tokenglass.engine.native import ggml
from tokenglass.engine.native.arrays import Floats, copy_rows, floats_at
from tokenglass.engine.native.buffers import logged_buffers, memory_by_device
from tokenglass.engine.native.ggml import INT, POINTER
from tokenglass.engine.native.graph import GraphReader, NodeListener, NodeObserver
from tokenglass.engine.native.lib import llama, type_id
from tokenglass.engine.native.log import capture_log, failure
from tokenglass.engine.native.model import Weights
from tokenglass.engine.native.threads import sharing
from tokenglass.engine.system.machine import usable_cores

DEFAULT_CONTEXT = 4096
CONTEXT_PADDING = 256  # llama.cpp rounds a context up to a multiple of this
DEFAULT_BATCH = 512
_MOST_OUTPUTS = 32  # rows of logits per call, so that memory never grows with context x vocabulary
_LONGEST_UNABORTABLE_CALL = 32  # tokens; such a call ends soon by itself, and is spared a Python call per node

# With more cells than this in an F16 or F32 cache, the CPU's flash attention for one token splits the cache among the
# threads, so that their number changes the rounding. It is ggml's 512, less the padding.
_MOST_CELLS_UNSPLIT = 256
_SPLIT_CACHE_TYPES = {"f16", "f32"}  # even one of each, since llama.cpp casts F32

FLASH_ATTN_TYPES = {"auto": -1, "off": 0, "on": 1}  # enum llama_flash_attn_type
_ROPE_SCALING_TYPES = {"auto": -1, "none": 0, "linear": 1, "yarn": 2}  # enum llama_rope_scaling_type
_ROPE_SETTINGS = [name for name in SPECS if name.startswith(("rope_freq_", "yarn_"))]  # named as llama.cpp names them
_FLASH_ATTN_REFUSED = re.compile(r"flash.att.*(disabled|forcing off)", re.IGNORECASE)  # in the log

_SEQUENCE = 0  # the id of the only one
_FIRST_LAYER = 0
_TO_THE_END = -1  # as the end of a range of positions
_WHOLE_STATE = 0
_PARTIAL_STATE = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

# What llama_decode returns
_SUCCEEDED = 0
ABORTED = 2
_FAILURES = {
    -1: (InternalError, "invalid batch"),
    -2: (OutOfMemory, "out of memory"),
    1: (Crashed, "cache full"),
}

_logits_address = ggml.bind("llama_get_logits_ith", POINTER, POINTER, INT)
# This is the C++ symbol of llama_context::get_sched, which the C API does not offer.
_get_scheduler = ggml.bind_optional("_ZNK13llama_context9get_schedEv", POINTER, POINTER)


def context_parameters(model: Weights, settings: Settings) -> Any:
    """llama_context_params for these settings."""
    params = llama.llama_context_default_params()
    params.n_ctx = context_size(model.trained_context, settings)
    params.n_batch = settings.batch or max(DEFAULT_BATCH, settings.ubatch or 0)
    params.n_ubatch = min(settings.ubatch or DEFAULT_BATCH, params.n_batch)
    params.n_threads = settings.threads or usable_cores()
    params.n_threads_batch = settings.threads_batch or params.n_threads
    params.flash_attn_type = FLASH_ATTN_TYPES[settings.flash_attn]
    params.type_k = type_id(settings.cache_type_k)
    params.type_v = type_id(settings.cache_type_v)
    params.op_offload = bool(model.devices)
    params.offload_kqv = bool(model.devices) and settings.kv_offload
    params.swa_full = settings.swa_full
    params.no_perf = True
    _set_rope(params, settings)
    return params


def context_size(trained: int | None, settings: Settings) -> int:
    """The tokens that a context opens with, for a model that was trained on this many."""
    trained = trained or DEFAULT_CONTEXT
    if settings.context is None:
        return min(DEFAULT_CONTEXT, trained)
    return settings.context or trained  # -c 0 asks for the trained length


def _set_rope(params: Any, settings: Settings) -> None:
    params.rope_scaling_type = _ROPE_SCALING_TYPES[settings.rope_scaling]
    for name in _ROPE_SETTINGS:
        value = getattr(settings, name)
        if value is not None:
            setattr(params, name, value)
    if settings.rope_scale:
        if settings.rope_freq_scale:
            raise InputError("--rope-scale is the inverse of --rope-freq-scale: give only one of them")
        params.rope_freq_scale = 1 / settings.rope_scale


class Context:
    """A llama_context with one sequence. With `read_graph`, listeners can `subscribe` to the nodes of its graph.

    `size`, `batch`, `ubatch` and `flash_attn` are what llama.cpp gave, which may not be what the settings asked for.
    """

    def __init__(self, model: Weights, settings: Settings, *, read_graph: bool = False) -> None:
        self.model = model
        self.graph_reader = GraphReader() if read_graph else None
        self._copies_inputs = False
        params = context_parameters(model, settings)
        params.n_outputs_max = min(_MOST_OUTPUTS, params.n_batch)
        if self.graph_reader:
            params.cb_eval = self.graph_reader.callback
        self._params = params
        self._allocate(params.n_ctx)

        self.batch: int = llama.llama_n_batch(self.pointer)
        self.ubatch: int = llama.llama_n_ubatch(self.pointer)
        params.n_batch = self.batch  # llama.cpp caps both at the context, and they must not grow with it
        params.n_ubatch = self.ubatch
        self.threads: int = params.n_threads
        self.threads_batch: int = params.n_threads_batch
        self.most_outputs = min(_MOST_OUTPUTS, self.batch)
        flash_attn_refused = any(_FLASH_ATTN_REFUSED.search(line.text) for line in self.log)
        self.flash_attn = settings.flash_attn != "off" and not flash_attn_refused

        self._settings = settings
        self._cells_filled = 0  # since the cache was empty, so no fewer than are in use
        has_split_type = {settings.cache_type_k, settings.cache_type_v} <= _SPLIT_CACHE_TYPES
        # Under "on", the CPU also takes over from a device that lacks flash attention.
        may_attend_on_cpu = not params.offload_kqv or "CPU" in model.placement or settings.flash_attn == "on"
        self._splits_cache = model.attends and self.flash_attn and has_split_type and may_attend_on_cpu

        self._llama_batch = _new_batch(self.batch)
        self._batch_tokens = self._llama_batch.token
        self._batch_positions = self._llama_batch.pos
        self._batch_wants_logits = self._llama_batch.logits

    def _allocate(self, size: int) -> None:
        """Make the llama_context, for at least `size` tokens."""
        self._params.n_ctx = size
        with capture_log(quiet=self.model.simulated) as log:
            self.pointer = self.model.new_context(self._params)
        self.log = log
        if not self.pointer:
            raise failure("create a context with these settings", log)
        self.size: int = llama.llama_n_ctx(self.pointer)
        self._cache = llama.llama_get_memory(self.pointer)
        self._threads_in_use = self._params.n_threads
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
        if not used:
            return
        loaded = self._load_state(state, whole=True)
        if not loaded or self.used() != used:
            raise Crashed(f"llama.cpp did not take back its cache of {used} positions in a new context")

    def close(self) -> None:
        llama.llama_batch_free(self._llama_batch)
        llama.llama_free(self.pointer)
        del self.pointer, self._cache, self._batch_tokens  # a later use raises, where llama.cpp would crash

    def memory(self) -> list[Memory]:
        """What llama.cpp allocated on each device, for the model and this context. The CPU comes first."""
        devices = self.model.devices
        return memory_by_device(self.model.buffers + logged_buffers(self.log, devices), devices)

    # The cache

    def used(self) -> int:
        """Positions in the cache, as llama.cpp reports them."""
        return int(llama.llama_memory_seq_pos_max(self._cache, _SEQUENCE)) + 1

    def oldest_position(self) -> int:
        """The first position that the cache still holds, which a sliding window moves on."""
        return int(llama.llama_memory_seq_pos_min(self._cache, _SEQUENCE))

    def remove_from(self, position: int) -> bool:
        """Drop this position and all later ones. False if llama.cpp refuses."""
        return bool(llama.llama_memory_seq_rm(self._cache, _SEQUENCE, position, _TO_THE_END))

    def clear(self) -> None:
        also_zero_the_data = True
        llama.llama_memory_clear(self._cache, also_zero_the_data)
        self._cells_filled = 0

    def state(self, *, whole: bool = False) -> bytearray:
        """A copy of the `whole` cache, or of what cannot be rewound: the recurrent state, or the sliding window."""
        flags = _WHOLE_STATE if whole else _PARTIAL_STATE
        state = bytearray(llama.llama_state_seq_get_size_ext(self.pointer, _SEQUENCE, flags))
        buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
        written = llama.llama_state_seq_get_data_ext(self.pointer, buffer, len(state), _SEQUENCE, flags)
        return state if written else bytearray()

    def cache_bytes(self) -> int:
        """The size of what the cache holds now, all of which a step reads."""
        return int(llama.llama_state_seq_get_size_ext(self.pointer, _SEQUENCE, _WHOLE_STATE))

    def restore(self, state: bytearray | memoryview, length: int, *, whole: bool = False) -> bool:
        """Go back to the `length` positions that the cache held at `state`. False if llama.cpp refuses."""
        if not self._load_state(state, whole=whole):
            return False
        if not self.remove_from(length):
            return False
        return self.used() == length

    def _load_state(self, state: bytearray | memoryview, *, whole: bool) -> bool:
        flags = _WHOLE_STATE if whole else _PARTIAL_STATE
        buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
        self._cells_filled = self.size  # a state does not tell
        return bool(llama.llama_state_seq_set_data_ext(self.pointer, buffer, len(state), _SEQUENCE, flags))

    # Calls of the model

    def decode(self, tokens: Sequence[int], start: int, outputs: int, cancelled: Callable[[], bool]) -> bool:
        """Make one call from position `start`, with logits for the last `outputs` tokens. False if it was cancelled."""
        count = len(tokens)
        assert count <= self.batch
        self._llama_batch.n_tokens = count
        for index, token in enumerate(tokens):
            self._batch_tokens[index] = token
            self._batch_positions[index] = start + index
            self._batch_wants_logits[index] = index >= count - outputs
        return self._run(self._llama_batch, start, cancelled)

    def decode_rows(
        self, rows: Floats, positions: NDArray[np.int32], outputs: int, cancelled: Callable[[], bool], *, causal: bool
    ) -> bool:
        """Like `decode`, for embeddings in place of tokens. `positions` has a row for each section of RoPE."""
        count = len(rows)
        assert count <= (self.batch if causal else self.ubatch)
        for index in range(count):
            self._batch_wants_logits[index] = index >= count - outputs
        rows = np.array(rows, order="C")  # a copy, since ctypes takes no read-only array
        positions = np.ascontiguousarray(positions)
        batch = llama.llama_batch(
            n_tokens=count,
            token=None,
            embd=np.ctypeslib.as_ctypes(rows.reshape(-1)),
            pos=np.ctypeslib.as_ctypes(positions.reshape(-1)),
            n_seq_id=self._llama_batch.n_seq_id,
            seq_id=self._llama_batch.seq_id,
            logits=self._llama_batch.logits,
        )
        try:
            self._set_attention(causal=causal)
            with self.graph_reader.reading_inputs() if self.graph_reader else nullcontext():
                return self._run(batch, int(positions[0, 0]), cancelled)
        finally:
            self._set_attention(causal=True)

    def _set_attention(self, *, causal: bool) -> None:
        llama.llama_set_causal_attn(self.pointer, causal)

    def _run(self, batch: Any, start: int, cancelled: Callable[[], bool]) -> bool:
        """Call llama_decode, and raise whatever went wrong in it. False if it was cancelled."""
        count = batch.n_tokens
        self._cells_filled += count
        self._share_cpus()
        if count > _LONGEST_UNABORTABLE_CALL:
            abort = llama.ggml_abort_callback(lambda _: cancelled())  # the name keeps it alive
            llama.llama_set_abort_callback(self.pointer, abort, None)
            status = llama.llama_decode(self.pointer, batch)
            llama.llama_set_abort_callback(self.pointer, llama.ggml_abort_callback(), None)
        else:
            status = llama.llama_decode(self.pointer, batch)

        if self.graph_reader and self.graph_reader.error:
            listener_error = self.graph_reader.error
            self.graph_reader.error = None
            raise listener_error
        if status == _SUCCEEDED:
            return True
        if status == ABORTED:
            return False
        error_type, cause = _FAILURES.get(status, (Crashed, "compute failed"))
        raise error_type(f"llama_decode returned {status} ({cause}) for {count} tokens at position {start}")

    def _share_cpus(self) -> None:
        """Leave other programs their CPUs, where the user set no number and the result stays the same.

        A batch keeps its threads. The load may be gone before it ends, and on ARM their number chooses its kernels.
        """
        sharing.expect(max(self.threads, self.threads_batch))
        rounds_by_threads = self._splits_cache and self._cells_filled > _MOST_CELLS_UNSPLIT
        keeps_threads = self._settings.threads or rounds_by_threads
        threads = self.threads if keeps_threads else sharing.fitting(self.threads)
        if threads != self._threads_in_use:
            self._threads_in_use = threads
            llama.llama_set_n_threads(self.pointer, threads, self.threads_batch)

    def synchronize(self) -> None:
        """Wait until the devices have finished the last call."""
        llama.llama_synchronize(self.pointer)

    def logits(self, index: int = -1) -> Floats:
        """The logits after token `index` of the last call: a view that the next call overwrites."""
        address = _logits_address(self.pointer, index)
        if not address:
            raise InternalError(f"logits were read for token {index} of a call that gave it none")
        return floats_at(address, self.model.vocab.size)

    # Looking inside a call

    def subscribe(self, nodes: Iterable[str], read: NodeListener) -> None:
        """From now on, `read` gets the name and rows of each of these graph nodes."""
        assert self.graph_reader
        self.graph_reader.subscribe(nodes, read)

    def observe(self, observer: NodeObserver) -> None:
        """From now on, `observer` is asked about every node of the graph."""
        assert self.graph_reader
        self.graph_reader.observer = observer

    def pause_graph_reader(self, *, paused: bool) -> None:
        """Stop or resume the graph's calls into Python.

        Each new graph gets the callback anew, so a pause must be asked for again before every call.
        """
        assert self.graph_reader
        was_paused = self.graph_reader.paused
        self.graph_reader.paused = paused
        if not _get_scheduler:  # then a paused reader is still called, and wants nothing
            return
        if paused:
            ggml.backend_sched_set_eval_callback(_get_scheduler(self.pointer), None, None)
        elif was_paused:
            ggml.backend_sched_set_eval_callback(_get_scheduler(self.pointer), self.graph_reader.callback, None)

    def copy_inputs(self) -> None:
        """Have llama.cpp copy out the first layer's input. It aborts on an architecture that does not offer this."""
        self._copies_inputs = True
        enabled = True
        llama.llama_set_embeddings_layer_inp(self.pointer, _FIRST_LAYER, enabled)

    def copied_inputs(self, count: int) -> Floats:
        """What entered the first layer for the `count` tokens of the last call."""
        rows = llama.llama_get_embeddings_layer_inp(self.pointer, _FIRST_LAYER)
        return copy_rows(rows, count, self.model.width)


def _new_batch(size: int) -> Any:
    """A llama_batch for `size` tokens, all of the one sequence. It must be freed."""
    embedding_width = 0  # it holds tokens
    sequences_per_token = 1
    batch = llama.llama_batch_init(size, embedding_width, sequences_per_token)
    for index in range(size):
        batch.n_seq_id[index] = sequences_per_token
        batch.seq_id[index][0] = _SEQUENCE
    return batch
