"""Comparing two runs layer by layer, in bounded memory.

The arrays here have one row for each point in the residual stream: row 0 is the input of the first layer, and row N + 1
is the output of layer N.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.worker.sequence import Floats, Sequence

_SKETCH_WIDTH = 32  # a random projection to this many numbers keeps distances to within about a quarter
_NOT_COMPUTED = np.inf
_BROKEN = 1e18  # stands for a value that was computed and is not finite

_WORST_POSITIONS = 16  # a row is judged by its mean error at this many positions
_LEAST_ERROR_LIMIT = 0.02
_NOISE_FACTOR = 5  # a row differs beyond this many times its noise
# A difference begins at the first position that has this share of the row's error, or else this much error.
_ONSET_SHARE = 0.25
_CLEAR_ONSET = 0.3


class LayerSketcher:
    """Reads a sequence's graph, and keeps a short random projection of the residual stream at every position.

    `overwrite` is whether a position that is computed again replaces the sketch that it had.
    """

    def __init__(self, sequence: Sequence, length: int, *, overwrite: bool = True) -> None:
        model = sequence.model
        self.sketches = np.full((model.layers + 1, length, _SKETCH_WIDTH), _NOT_COMPUTED, np.float32)
        self._overwrite = overwrite
        self._projection = np.random.default_rng(0).standard_normal((model.width, _SKETCH_WIDTH), np.float32)
        self._row_of_node = {"embd": 0, "inp_scaled": 0}
        for layer in range(model.layers):
            self._row_of_node[f"l_out-{layer}"] = layer + 1
        self._micro_batches: dict[str, list[Floats]] = defaultdict(list)  # of the call in progress, by node
        sequence.subscribe(self._row_of_node, self._read_node)

    def _read_node(self, node: str, values: Floats) -> None:
        model_width = len(self._projection)
        if values.shape[1] != model_width:
            return
        with np.errstate(all="ignore"):
            sketch = np.nan_to_num(values @ self._projection, nan=_BROKEN, posinf=_BROKEN, neginf=_BROKEN)
        self._micro_batches[node].append(sketch)

    def store_call(self, start: int, count: int, outputs: int) -> None:
        """Store what the last call computed: `count` tokens from `start` on, the last `outputs` of them with logits."""
        end = start + count
        for node, micro_batches in self._micro_batches.items():
            computed = np.concatenate(micro_batches)
            covers_the_call = len(computed) >= count
            covers_the_outputs = outputs > 0 and len(computed) == outputs  # the last layer computes only those
            if not (covers_the_call or covers_the_outputs):
                continue
            computed = computed[-count:]
            destination = self.sketches[self._row_of_node[node], end - len(computed) : end]
            writable = self._overwrite | np.isinf(destination)
            np.copyto(destination, computed[: len(destination)], where=writable)
        self._micro_batches.clear()


def relative_errors(reference: Floats, other: Floats) -> Floats:
    """The relative distance between two runs' sketches, by row and position. It is 0 where either has no value."""
    in_both = np.isfinite(reference[..., :1]) & np.isfinite(other[..., :1])
    expected = np.where(in_both, reference, 0).astype(np.float64)
    actual = np.where(in_both, other, 0).astype(np.float64)
    size = np.maximum(np.linalg.norm(expected, axis=-1), 1e-9)
    errors: Floats = np.linalg.norm(expected - actual, axis=-1) / size
    return errors


@dataclass
class Departure:
    """Where one run first departs from another."""

    by_layer: list[float]  # for the input and then each layer, the relative error at the worst positions
    layer: int | None  # the first layer whose output differs
    at_input: bool  # whether the input of the first layer already differs
    position: int | None


def first_departure(errors: Floats, noise: Floats) -> Departure:
    """Find the first row whose error is beyond its noise. A fault never shows before its own layer.

    `errors` come from `relative_errors`, and `noise` is each row's mean error between two healthy runs.
    """
    limits = np.maximum(_LEAST_ERROR_LIMIT, _NOISE_FACTOR * noise)
    excess_by_position = (errors / limits[:, None]).max(axis=0)
    worst_positions = np.argsort(-excess_by_position)[:_WORST_POSITIONS]
    row_errors = np.array([_mean_error(row, worst_positions) for row in errors])
    by_layer = [float(f"{error:.3g}") for error in row_errors]

    differs = row_errors > limits
    if not differs.any():
        return Departure(by_layer, layer=None, at_input=False, position=None)
    row = int(differs.argmax())
    onset = min(_ONSET_SHARE * row_errors[row], _CLEAR_ONSET)
    beyond_onset = errors[row] > max(limits[row], onset)
    return Departure(by_layer, layer=max(0, row - 1), at_input=row == 0, position=int(beyond_onset.argmax()))


def _mean_error(row: Floats, positions: NDArray[np.intp]) -> float:
    """The mean of a row's errors at these positions, leaving out those at which it has none."""
    errors = row[positions]
    if not errors.any():
        # The last layer is computed only where logits are wanted, so it may have to use its own worst positions.
        errors = np.sort(row)[-_WORST_POSITIONS:]
    if not errors.any():
        return 0.0
    return float(errors[errors > 0].mean())
