"""One tensor against its source, judged by what llama.cpp's own quantiser would lose on the same rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.diagnostics.doctor.original.source import Pair
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats

_SAMPLE, _SUSPECTS, _BLOCK = 32, 64, 1 << 18  # rows, rows, weights
_SLACK = 2.0  # an importance matrix trades plain error for weighted error
_FLOOR = 0.004  # of a row's size: a float32 checkpoint may have passed through bfloat16


class Verdict(NamedTuple):
    error: float  # relative, over the rows that were read
    expected: float
    fault: str | None


def _sizes(rows: Floats) -> NDArray[np.float32]:
    sizes: NDArray[np.float32] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return sizes


def _ratio(part: Floats, whole: Floats) -> float:
    sizes = [float(np.linalg.norm(each.astype(np.float64))) for each in (part, whole)]
    return sizes[0] / max(sizes[1], 1e-30)


def _spread(pair: Pair) -> NDArray[np.intp]:
    return np.unique(np.random.default_rng(0).integers(0, pair.count, _SAMPLE))


def sampled(lab: Lab, pair: Pair, form: str) -> Verdict:
    """From a few rows: enough for a fault of the whole tensor."""
    if not pair.fits(form):
        shapes = "×".join(map(str, pair.tensor.shape[::-1])), "×".join(map(str, pair.parts[0].shape))
        return Verdict(1, 0, "has the shape {}, not {}".format(*shapes))
    table, indices = lab.weights(pair.tensor), _spread(pair)
    ours, theirs = table.rows(indices.tolist()), pair.rows(form, indices)
    rounded = table.rounded(theirs)
    error, expected = _ratio(ours - theirs, theirs), _ratio(rounded - theirs, theirs)
    energy = max(float(np.vdot(theirs, theirs)), 1e-30)
    scale = float(np.vdot(ours - rounded, theirs)) / energy + 1
    # Rounding errs at random, so a common factor shows far below its size.
    if (
        abs(scale - 1) > 0.01 + expected**2
        and _ratio(ours - scale * theirs, scale * theirs) < _SLACK * expected + _FLOOR
    ):
        return Verdict(error, expected, f"is {scale:.3g} times the original")
    if not error <= _SLACK * expected + _FLOOR:
        return Verdict(error, expected, f"differs by {error:.1%}, where {pair.tensor.type} loses {expected:.1%}")
    return Verdict(error, expected, None)


def whole(lab: Lab, pair: Pair, form: str) -> Verdict:
    """Every row is read, and those that stand out are quantised to see what they should have lost."""
    if not pair.fits(form):
        return sampled(lab, pair, form)
    table, step, errors, sizes = lab.weights(pair.tensor), max(1, _BLOCK // pair.shape[1]), [], []
    for start, ours in zip(range(0, pair.count, step), table.blocks(_BLOCK), strict=False):
        theirs = pair.rows(form, np.arange(start, min(start + step, pair.count)))
        errors.append(np.nan_to_num(_sizes(ours[: len(theirs)] - theirs), nan=np.inf))
        sizes.append(_sizes(theirs))
    error, size, first = np.concatenate(errors), np.concatenate(sizes), sampled(lab, pair, form)
    size = np.maximum(size, size.mean() / 20)  # rounding can take all of a row that is nearly nothing
    excess = error / np.maximum(size, 1e-30)
    suspects = np.sort(np.argsort(-excess)[:_SUSPECTS])
    suspects = suspects[excess[suspects] > (0 if first.fault else _SLACK * first.expected) + _FLOOR]
    if len(suspects):
        theirs = pair.rows(form, suspects)
        due = _sizes(table.rounded(theirs) - theirs)
        suspects = suspects[error[suspects] > 1.5 * _SLACK * due + _FLOOR * size[suspects]]
    total = _ratio(np.minimum(error, 1e15), size)
    if len(suspects) and len(rows := np.flatnonzero(excess >= excess[suspects].min() / 2)) < pair.count / 2:
        where = f"row {rows[0]}" if len(rows) == 1 else f"{len(rows)} rows, from {rows[0]} to {rows[-1]}"
        return Verdict(total, first.expected, f"differs in {where}")
    return first._replace(error=total)
