"""Comparing two runs layer by layer, in bounded memory."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tokenglass.engine.worker.sequence import Floats, Sequence

_SKETCH = 32  # a random projection to this many numbers keeps distances to within about a quarter
_WORST_POSITIONS = 16


class Layers:
    """A sketch of the residual stream at every position: row 0 is the input, row N + 1 the output of layer N."""

    def __init__(self, sequence: Sequence, length: int, *, overwrite: bool = True) -> None:
        self._overwrite = overwrite  # whether a position that is computed again replaces what it had
        model = sequence.model
        self.sketches = np.full((model.layers + 1, length, _SKETCH), np.inf, np.float32)  # inf: not seen
        self._projection = np.random.default_rng(0).standard_normal((model.width, _SKETCH), np.float32)
        self._rows = {"embd": 0, "inp_scaled": 0} | {f"l_out-{layer}": layer + 1 for layer in range(model.layers)}
        self._parts: dict[str, list[Floats]] = defaultdict(list)
        sequence.subscribe(self._rows, self._read)

    def _read(self, name: str, values: Floats) -> None:
        if values.shape[1] == len(self._projection):
            with np.errstate(all="ignore"):
                self._parts[name].append(np.nan_to_num(values @ self._projection, nan=1e18, posinf=1e18, neginf=1e18))

    def place(self, start: int, count: int, outputs: int) -> None:
        """File what the last call computed. The last layer has rows for the outputs only."""
        for name, parts in self._parts.items():
            if len(rows := np.concatenate(parts)) >= count or len(rows) == outputs > 0:
                rows = rows[-count:]
                room = self.sketches[self._rows[name], start + count - len(rows) : start + count]
                np.copyto(room, rows[: len(room)], where=self._overwrite | np.isinf(room))
        self._parts.clear()


def errors(reference: Floats, other: Floats) -> Floats:
    """Relative distance by layer and position; 0 where either run has no value."""
    seen = np.isfinite(reference[..., 0]) & np.isfinite(other[..., 0])
    first, second = (np.where(seen[..., None], side, 0).astype(np.float64) for side in (reference, other))
    distance: Floats = np.linalg.norm(first - second, axis=-1) / np.maximum(np.linalg.norm(first, axis=-1), 1e-9)
    return distance


@dataclass
class Parting:
    """Where two runs part."""

    by_layer: list[float]  # the input, then each layer: relative distance at the worst positions
    layer: int | None  # the first layer whose output differs
    at_input: bool
    position: int | None


def parting(distance: Floats, noise: Floats) -> Parting:
    """`noise` is each layer's mean error between healthy runs. A fault never shows before its own layer."""
    limit = np.maximum(0.02, 5 * noise)
    worst = np.argsort(-(distance / limit[:, None]).max(axis=0))[:_WORST_POSITIONS]
    # The last layer is computed only where logits are wanted, so it may have to use its own worst positions.
    picked = [row[worst] if row[worst].any() else np.sort(row)[-_WORST_POSITIONS:] for row in distance]
    profile = np.array([row[row > 0].mean() if row.any() else 0.0 for row in picked])
    by_layer = [float(f"{value:.3g}") for value in profile]
    if not (profile > limit).any():
        return Parting(by_layer, None, False, None)
    row = int((profile > limit).argmax())
    position = int((distance[row] > max(limit[row], min(profile[row] / 4, 0.3))).argmax())
    return Parting(by_layer, max(0, row - 1), row == 0, position)
