"""The end of a model, rebuilt in numpy from its file: the final norm and the output matrix."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import Settings
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats

_BLOCK_ROWS = 4096  # of the output matrix at a time, so that memory does not grow with the vocabulary
_DEFAULT_EPSILON = 1e-5
_GEMMA_SOFT_CAP = 30  # what llama.cpp may apply to a Gemma file that gives none
_UNCLIPPED_RANGE = 70  # real log-probabilities are clipped further than this below the highest
_UNSCALED_TOLERANCE = 0.1  # a fitted scale this close to 1 is taken to be 1
_LEAST_CORRELATION = 0.98  # of the rebuilt logits with the real ones


class OutputHead:
    """Turns a layer's output into logits. Call `fit` first: it finds what the file does not say."""

    def __init__(self, lab: Lab, settings: Settings) -> None:
        self._lab = lab
        header = lab.header(settings)
        self._architecture = header.architecture
        tables = {tensor.name: lab.weights(tensor) for tensor in header.tensors if not tensor.name.startswith("blk")}

        def vector(name: str) -> Floats | None:
            return tables[name].rows([0])[0] if name in tables else None

        self._matrix = tables.get("output.weight") or tables["token_embd.weight"]
        self._norm_gain = vector("output_norm.weight")
        self._norm_bias = vector("output_norm.bias")
        self._output_bias = vector("output.bias")

        rms_epsilon = header.get("attention.layer_norm_rms_epsilon")
        self._subtracts_mean = rms_epsilon is None  # as LayerNorm does, and RMSNorm does not
        self._epsilon = rms_epsilon or header.get("attention.layer_norm_epsilon", _DEFAULT_EPSILON)
        self._soft_cap = header.get("final_logit_softcapping")
        self._scale = 1.0

    def normalise(self, states: Floats) -> Floats:
        """Apply the final norm to each row."""
        if self._subtracts_mean:
            states = states - states.mean(axis=1, keepdims=True)
        mean_square = (states * states).mean(axis=1, keepdims=True)
        normalised: Floats = states / np.sqrt(mean_square + np.float32(self._epsilon))
        if self._norm_gain is not None:
            normalised = normalised * self._norm_gain
        if self._norm_bias is not None:
            normalised = normalised + self._norm_bias
        return normalised

    def logit_blocks(self, normalised: Floats) -> Iterator[tuple[NDArray[np.intp], Floats]]:
        """Go through the vocabulary a block at a time. Yield the block's tokens, and each row's logits for them."""
        for number, block in enumerate(self._matrix.blocks(_BLOCK_ROWS * self._matrix.width)):
            start = number * _BLOCK_ROWS
            self._lab.progress("Applying the output matrix", start, self._matrix.count)
            tokens = np.arange(start, start + len(block))
            yield tokens, self._finish(normalised @ block.T, tokens)

    def logits_of(self, normalised: Floats, tokens: list[int]) -> Floats:
        """Give one logit for each row: that of the token at the same index."""
        products = np.einsum("ij,ij->i", normalised, self._matrix.rows(tokens))
        return self._finish(products, np.array(tokens))

    def _finish(self, products: Floats, tokens: NDArray[np.intp]) -> Floats:
        """Turn products with these tokens' rows of the output matrix into logits: bias, then scale, then soft cap."""
        if self._output_bias is not None:
            products = products + self._output_bias[tokens]
        logits = products * np.float32(self._scale)
        if self._soft_cap:
            return _soft_capped(logits, self._soft_cap)
        return logits

    def fit(self, last_state: Floats, real_logprobs: Floats) -> bool:
        """Find the scale and soft cap that turn the last layer's output into the model's real distribution.

        Returns whether the head then gives that distribution, which is the proof that it was rebuilt rightly.
        """
        if not self._matrix.readable or not self._has_shape(len(last_state), len(real_logprobs)):
            return False
        blocks = self.logit_blocks(self.normalise(last_state[None]))
        logits = np.concatenate([block[0] for _, block in blocks])
        unclipped = real_logprobs > real_logprobs.max() - _UNCLIPPED_RANGE
        real = real_logprobs[unclipped]

        if not self._soft_cap and self._architecture.startswith("gemma"):
            capped = _soft_capped(logits, _GEMMA_SOFT_CAP)
            if np.std(capped[unclipped] - real) < np.std(logits[unclipped] - real):
                self._soft_cap = _GEMMA_SOFT_CAP
                logits = capped

        rebuilt = logits[unclipped]
        if not np.isfinite(logits).all() or not rebuilt.std():
            return False
        slope = float(np.polyfit(rebuilt, real, deg=1)[0])
        if abs(slope - 1) >= _UNSCALED_TOLERANCE:  # Granite, Cohere and others scale their logits
            self._scale = slope
        return slope > 0 and float(np.corrcoef(rebuilt, real)[0, 1]) > _LEAST_CORRELATION

    def _has_shape(self, width: int, vocabulary_size: int) -> bool:
        for vector in (self._norm_gain, self._norm_bias):
            if vector is not None and len(vector) != width:
                return False
        return self._matrix.width == width and self._matrix.count == vocabulary_size


def _soft_capped(logits: Floats, cap: float) -> Floats:
    capped: Floats = np.tanh(logits / np.float32(cap)) * np.float32(cap)
    return capped
