"""A llama.cpp context that turns a batch of token sequences into one pooled vector each."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import Settings
from tokenglass.engine.errors import Crashed, Interrupted
from tokenglass.engine.native.context import parameters
from tokenglass.engine.native.graph import Floats
from tokenglass.engine.native.lib import captured, llama
from tokenglass.engine.native.model import Weights, failure

_INTERRUPTIBLE = 512  # tokens; shorter calls end soon by themselves, and are spared a Python call per node


def is_encoder_decoder(model: Weights) -> bool:
    return bool(llama.llama_model_has_encoder(model.pointer) and llama.llama_model_has_decoder(model.pointer))


class EmbeddingContext:
    """llama.cpp pools within a micro-batch, even for a causal model, so each call here is exactly one."""

    def __init__(
        self, model: Weights, settings: Settings, batch: int, sequences: int, pooling: str, stop: Callable[[], bool]
    ) -> None:
        params = parameters(model, settings)
        params.n_ctx = params.n_batch = params.n_ubatch = batch
        params.n_seq_max = sequences
        params.embeddings = params.kv_unified = params.swa_full = True
        # With any pooling but none, llama.cpp neither computes nor allocates logits.
        params.pooling_type = getattr(llama, f"LLAMA_POOLING_TYPE_{pooling.upper()}")
        with captured() as log:
            self.pointer = model.create(params)
        if not self.pointer:
            raise failure("create an embedding context with these settings", log)

        self.width: int = llama.llama_model_n_embd_out(model.pointer)
        self._run = llama.llama_encode if llama.llama_model_has_encoder(model.pointer) else llama.llama_decode
        self._cache = llama.llama_get_memory(self.pointer)
        self._abort, self._never = llama.ggml_abort_callback(lambda _: stop()), llama.ggml_abort_callback()
        self._ids, self._positions, self._owners = np.zeros((3, batch), np.int32)
        self._wanted, self._counts = np.ones(batch, np.int8), np.ones(batch, np.int32)
        # Each token has a list of the sequences that it belongs to: here, the address of its one owner.
        self._lists = np.arange(batch, dtype=np.uintp) * self._owners.itemsize + self._owners.ctypes.data
        self._batch, types = llama.llama_batch(), dict(llama.llama_batch._fields_)
        arrays: list[NDArray[Any]] = [self._ids, self._positions, self._counts, self._lists, self._wanted]
        for name, array in zip(("token", "pos", "n_seq_id", "seq_id", "logits"), arrays, strict=True):
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, types[name]))

    def close(self) -> None:
        llama.llama_free(self.pointer)
        del self.pointer, self._cache

    def embed(self, sequences: Sequence[Sequence[int]]) -> Floats:
        """One row per sequence, not normalised. Together they must fit the batch."""
        count = 0
        for number, ids in enumerate(sequences):
            at, count = count, count + len(ids)
            self._ids[at:count], self._positions[at:count], self._owners[at:count] = ids, np.arange(len(ids)), number
        self._batch.n_tokens = count
        if self._cache:
            llama.llama_memory_clear(self._cache, True)
        llama.llama_set_abort_callback(self.pointer, self._abort if count > _INTERRUPTIBLE else self._never, None)
        if (status := self._run(self.pointer, self._batch)) == 2:
            raise Interrupted
        if status:
            raise Crashed(f"llama.cpp returned {status} for a batch of {count} tokens in {len(sequences)} chunks")
        vectors = np.empty((len(sequences), self.width), np.float32)
        for number, vector in enumerate(vectors):
            if not (pooled := llama.llama_get_embeddings_seq(self.pointer, number)):
                raise Crashed("llama.cpp returned no embedding")
            ctypes.memmove(vector.ctypes.data, pooled, vector.nbytes)
        return vectors
