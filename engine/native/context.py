"""A llama.cpp context: one sequence's cache, and the calls that fill, rewind and read it."""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.schema import Settings
from tokenglass.engine.events import Memory, Step
from tokenglass.engine.machine import usable_cores
from tokenglass.engine.native.graph import Floats, Tap, floats_at
from tokenglass.engine.native.lib import INT, POINTER, captured, ggml, llama, type_id
from tokenglass.engine.native.model import Model, buffers, failure

MOST_OUTPUTS = 32  # rows of logits per call, so that memory never grows with context x vocabulary
DEFAULT_CONTEXT, DEFAULT_BATCH = 4096, 512
_FLASH = {"auto": -1, "off": 0, "on": 1}
_logits_address = ggml("llama_get_logits_ith", POINTER, POINTER, INT)


class Cancelled(Exception):
    """The user stopped the work."""


def parameters(model: Model, settings: Settings) -> Any:
    """llama_context_params for these settings."""
    params = llama.llama_context_default_params()
    trained = model.trained_context or DEFAULT_CONTEXT
    params.n_ctx = min(DEFAULT_CONTEXT, trained) if settings.context is None else settings.context or trained
    params.n_batch = settings.batch or max(DEFAULT_BATCH, settings.ubatch or 0)
    params.n_ubatch = min(settings.ubatch or DEFAULT_BATCH, params.n_batch)
    params.n_threads = params.n_threads_batch = settings.threads or usable_cores()
    params.flash_attn_type = _FLASH[settings.flash_attn]
    params.type_k, params.type_v = type_id(settings.cache_type_k), type_id(settings.cache_type_v)
    params.op_offload = params.offload_kqv = bool(model.devices)
    params.swa_full = False
    params.no_perf = True
    return params


class Context:
    """`tokens` is what the cache holds, and `journal` the calls that brought it to its state."""

    def __init__(
        self, model: Model, settings: Settings, *, tap: bool = False, cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        if not model.generates:
            raise InputError(f"{model.header.name} is not a model that continues text; try `tokenglass embed`")
        params = parameters(model, settings)
        params.n_outputs_max = min(MOST_OUTPUTS, params.n_batch)
        self.tap = Tap() if tap else None
        if self.tap:
            params.cb_eval = self.tap.callback
        with captured(quiet=model.simulated) as self.log:
            self.pointer = llama.llama_init_from_model(model.pointer, params)
        if not self.pointer:
            raise failure("create a context with these settings", self.log)

        self.model, self.cancelled = model, cancelled
        self.size: int = llama.llama_n_ctx(self.pointer)
        self.batch: int = llama.llama_n_batch(self.pointer)
        self.ubatch: int = llama.llama_n_ubatch(self.pointer)
        self.threads: int = params.n_threads
        self.most_outputs = min(MOST_OUTPUTS, self.batch)
        refused = any(re.search(r"flash.att.*(disabled|forcing off)", line.text, re.IGNORECASE) for line in self.log)
        self.flash_attn = settings.flash_attn != "off" and not refused
        self.tokens: list[int] = []
        self.journal: list[Step] = []
        self._cache = llama.llama_get_memory(self.pointer)
        self._abort = llama.ggml_abort_callback(lambda _: self.cancelled())
        self._never = llama.ggml_abort_callback()

        self._batch = llama.llama_batch_init(self.batch, 0, 1)
        self._ids, self._positions, self._wanted = self._batch.token, self._batch.pos, self._batch.logits
        for index in range(self.batch):
            self._batch.n_seq_id[index], self._batch.seq_id[index][0] = 1, 0

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self.pointer)
        self.pointer = None

    @property
    def used(self) -> int:
        """Positions in the cache, as llama.cpp reports them."""
        return int(llama.llama_memory_seq_pos_max(self._cache, 0)) + 1

    def memory(self) -> list[Memory]:
        """What llama.cpp allocated on each device."""
        found = {name: Memory(name) for name in ("CPU", *(device.name for device in self.model.devices))}
        for device, kind, count in self.model.buffers + buffers(self.log, self.model.devices):
            part = {"model": "weights", "KV": "cache", "RS": "cache"}.get(kind, "compute")
            setattr(found[device], part, getattr(found[device], part) + count)
        return list(found.values())

    def decode(self, tokens: Sequence[int], outputs: int = 1) -> None:
        """Append at most `batch` tokens in one call, keeping logits for the last `outputs` of them."""
        if self.cancelled():
            raise Cancelled
        start, count = len(self.tokens), len(tokens)
        assert count <= self.batch
        for index, token in enumerate(tokens):
            self._ids[index], self._positions[index], self._wanted[index] = (
                token,
                start + index,
                index >= count - outputs,
            )
        self._batch.n_tokens = count
        if count > MOST_OUTPUTS:  # short calls end soon by themselves, and are spared a Python call per node
            llama.llama_set_abort_callback(self.pointer, self._abort, None)
        status = llama.llama_decode(self.pointer, self._batch)
        if count > MOST_OUTPUTS:
            llama.llama_set_abort_callback(self.pointer, self._never, None)
        self.tokens += tokens
        self.journal.append(Step(start, list(tokens), outputs))
        if status == 2:  # whole micro-batches stay in the cache, but a recurrent state may be half written
            kept = 0 if self.model.recurrent else min(self.used, start + count)
            self.journal[-1:] = [Step(start, self.tokens[start:kept], 0)] if kept > start else []
            self.rewind(kept)
            raise Cancelled
        if status:
            self.reset()
            cause = {1: "no room in the cache", -1: "invalid batch", -2: "out of memory"}.get(status, "compute failed")
            raise EngineError(f"llama_decode returned {status} ({cause}) for {count} tokens at position {start}")

    def prefill(self, tokens: Sequence[int], outputs: int = 1, step: int | None = None) -> None:
        """Append any number of tokens, `step` (by default a batch) at a time."""
        step = min(step or self.batch, self.batch)
        for at in range(0, len(tokens), step):
            part = tokens[at : at + step]
            self.decode(part, min(outputs, len(part)) if at + step >= len(tokens) else 0)

    def logits(self, index: int = -1) -> Floats:
        """The logits after token `index` of the last call: a view that the next call overwrites."""
        address = _logits_address(self.pointer, index)
        if not address:
            raise EngineError("llama.cpp returned no logits")
        return floats_at(address, self.model.vocab.size)

    def rewind(self, length: int) -> bool:
        """Keep the first `length` tokens. If the cache cannot do that, empty it and return False."""
        if length >= len(self.tokens):
            return True
        oldest = llama.llama_memory_seq_pos_min(self._cache, 0)
        slid_past = self.model.window and oldest > max(0, length - self.model.window)
        if length and not slid_past and llama.llama_memory_seq_rm(self._cache, 0, length, -1):
            del self.tokens[length:]
            return True
        self.reset()
        return length == 0

    def reset(self) -> None:
        llama.llama_memory_clear(self._cache, True)
        self.tokens.clear()

    def replay(self, steps: Sequence[Step]) -> None:
        """Repeat another context's calls. Batch shapes change rounding, so this is how a state is rebuilt exactly."""
        for start, tokens, outputs in steps:
            self.seek(start)
            self.prefill(tokens, min(outputs, self.most_outputs))

    def seek(self, length: int) -> None:
        """Hold exactly the first `length` tokens, by prefilling them again if need be."""
        kept = self.tokens[:length]
        if not self.rewind(length):
            self.prefill(kept, 0)

    def copy_inputs(self) -> None:
        """Have llama.cpp copy out the first layer's input. It aborts on an architecture that does not offer this."""
        llama.llama_set_embeddings_layer_inp(self.pointer, 0, True)

    def copied_inputs(self, count: int) -> Floats:
        rows = llama.llama_get_embeddings_layer_inp(self.pointer, 0)
        return floats_at(ctypes.addressof(rows.contents), count * self.model.width).reshape(count, -1).copy()

    def synchronize(self) -> None:
        llama.llama_synchronize(self.pointer)
