"""The GGUF on llama.cpp against the original on transformers: the same tokens, then the logits and each layer.

A difference counts only beyond what quantisation explains. That is measured, by a second pass under transformers that
rounds as the GGUF's types do.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare import forcing, states
from tokenglass.diagnostics.compare.divergence import Divergence, figure
from tokenglass.diagnostics.compare.original.rounding import rounding_of
from tokenglass.diagnostics.compare.original.source import Original
from tokenglass.diagnostics.compare.original.transformers_process import Passes, PassTask, run_passes
from tokenglass.diagnostics.compare.reference import ORIGINAL
from tokenglass.engine.models.convert import upstream
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats

MOST_TOKENS = 1024
NEEDS_EXTRA = "needs the `original` extra: pip install '.[original]' in Tokenglass's folder"
_SCORED_POSITIONS = 256  # the last ones, whose logits are compared
_STRETCH = 16  # neighbouring positions, whose errors are averaged

# A layer departs beyond this many times the error that rounding explains, plus this share of its update.
_ERROR_FACTOR = 3.0
_ERROR_MARGIN = 0.02
# The logits diverge beyond this many times the mean KL that rounding explains, plus this margin.
_KL_FACTOR = 3.0
_KL_MARGIN = 0.01
# The same for the output head alone. It is held to a layer's factor, and KL goes with the square of an error.
_HEAD_KL_FACTOR = _ERROR_FACTOR**2
_HEAD_KL_MARGIN = _KL_MARGIN / 2
_NON_FINITE_ERROR = 1e9

# Where a mixture's router is near a tie, the least rounding sends a token to another expert. So in a mixture, this many
# positions are excused, and in a layer `_ERROR_FACTOR` more for each that stands out in the pass that rounds.
_REROUTED_POSITIONS = 3
_MOST_REROUTED_SHARE = 0.25  # of the positions
_GREATEST_REROUTED_ERROR = 2.0  # one expert's update in place of another's


class LayerError(NamedTuple):
    """A layer's error when both sides get the same input, as a share of its update, in its worst stretch."""

    error: float
    expected: float  # what rounding explains in that stretch
    departs_at: int | None  # the first position beyond the limit; None if the layer is within it


@dataclass
class Comparison:
    """How the GGUF's computation differs from the original's."""

    divergence: Divergence
    expected_kl: float  # what the same rounding costs under transformers
    layers: list[LayerError]  # empty if the two sides' layers cannot be compared
    first_layer: int | None  # the first that departs; the number of layers if it is the output head
    lens_logprobs: Floats | None  # the original's by layer, if they were asked for
    is_mixture: bool

    @property
    def diverges(self) -> bool:
        """Whether the logits differ by more than quantisation explains."""
        kl = np.sort(list(self.divergence.kl.values()))
        if self.is_mixture and np.isfinite(kl).all():
            kl = kl[: len(kl) - _excused_count(len(kl))]
        within_limit = kl.mean() <= _KL_FACTOR * self.expected_kl + _KL_MARGIN
        return not within_limit  # so that NaN diverges

    def evidence(self) -> dict[str, Any]:
        return {
            **self.divergence.evidence(),
            "expected_kl": figure(self.expected_kl),
            "last_position": max(self.divergence.kl),
        }


def compare(lab: Lab, settings: Settings, original: Original, ids: list[int], *, lens: bool = False) -> Comparison:
    """Run the tokens through the GGUF and then through the original. This closes the lab's model."""
    if not upstream.installed():
        raise InputError(f"running the original {NEEDS_EXTRA}")
    captured = states.capture(lab, settings, ids, scored=_SCORED_POSITIONS)
    matrices = [tensor for tensor in original.header.tensors if len(tensor.shape) > 1]
    task = PassTask(
        ids=ids,
        layers=lab.model(settings).layers,
        scored=len(captured.logprobs),
        architecture=original.header.architecture,
        roundings={tensor.name: rounding_of(tensor) for tensor in matrices},
        lens=lens,
    )
    lab.close()  # so that the two models need not fit in memory together
    passes = run_passes(lab, settings, original.folder, task, captured.layers)

    is_mixture = any("_exps." in tensor.name for tensor in matrices)
    layers: list[LayerError] = []
    first_layer = None
    if captured.layers is not None and captured.layers.shape[1:] == passes.exact.fed_states.shape[1:]:
        layers = _layer_errors(captured.layers, passes, is_mixture=is_mixture)
        first_layer = next((number for number, layer in enumerate(layers) if layer.departs_at is not None), None)
        if first_layer is None and not _head_agrees(captured.logprobs, passes):
            first_layer = task.layers
    return Comparison(
        divergence=_divergence(passes.exact.logprobs, captured.logprobs, first_position=len(ids) - task.scored),
        expected_kl=_mean_kl(passes.exact.logprobs, passes.rounded.logprobs),
        layers=layers,
        first_layer=first_layer,
        lens_logprobs=passes.lens_logprobs,
        is_mixture=is_mixture,
    )


def _kl_by_position(reference: Floats, other: Floats) -> list[float]:
    size = min(reference.shape[1], other.shape[1])  # either side may pad its vocabulary
    rows = zip(reference[:, :size], other[:, :size], strict=True)
    return [forcing.kl_terms(reference_row, other_row) for reference_row, other_row in rows]


def _mean_kl(reference: Floats, other: Floats) -> float:
    return float(np.mean(_kl_by_position(reference, other)))


def _divergence(original_logprobs: Floats, gguf_logprobs: Floats, first_position: int) -> Divergence:
    kl = _kl_by_position(original_logprobs, gguf_logprobs)
    same_top = (original_logprobs.argmax(axis=1) == gguf_logprobs.argmax(axis=1)).tolist()
    return Divergence(ORIGINAL.name, dict(enumerate(kl, first_position)), dict(enumerate(same_top, first_position)))


def _head_agrees(gguf_logprobs: Floats, passes: Passes) -> bool:
    """Whether the two output heads make the same of llama.cpp's last layer, within what rounding explains."""
    kl = _mean_kl(passes.exact.fed_logprobs, gguf_logprobs)
    expected_kl = _mean_kl(passes.exact.fed_logprobs, passes.rounded.fed_logprobs)
    return kl <= _HEAD_KL_FACTOR * expected_kl + _HEAD_KL_MARGIN


def _layer_errors(gguf_outputs: Floats, passes: Passes, *, is_mixture: bool) -> list[LayerError]:
    """Compare each layer's output under llama.cpp with what the original's layer makes of the same input."""
    inputs = [passes.exact.fed_states[0], *gguf_outputs[:-1]]
    exact_outputs = passes.exact.fed_states[1:]
    rounded_outputs = passes.rounded.fed_states[1:]
    errors = []
    expected = []
    for layer, gguf_output in enumerate(gguf_outputs):
        exact = exact_outputs[layer]
        update = np.maximum(np.linalg.norm(exact - inputs[layer], axis=1), 1e-9)
        errors.append(_share_of_update(gguf_output - exact, update))
        expected.append(_share_of_update(rounded_outputs[layer] - exact, update))
    return judge_layers(np.array(errors), np.array(expected), is_mixture=is_mixture)


def judge_layers(errors: Floats, expected: Floats, *, is_mixture: bool) -> list[LayerError]:
    """Judge each layer, given its errors and those that rounding explains, both by layer and position."""
    typical = np.median(expected, axis=1, keepdims=True)
    rerouted_by_rounding = (expected > _error_limit(typical)).sum(axis=1)
    layers = []
    for layer, layer_errors in enumerate(errors):
        rerouted = max(rerouted_by_rounding[layer], rerouted_by_rounding.mean())  # one layer's count is a small sample
        excused = _excused_count(len(layer_errors), rerouted) if is_mixture else 0
        layers.append(_judge_layer(layer_errors, expected[layer], excused))
    return layers


def _excused_count(positions: int, rerouted_by_rounding: float = 0) -> int:
    """How many of a mixture's positions may have gone to other experts than the original's."""
    return int(min(_REROUTED_POSITIONS + _ERROR_FACTOR * rerouted_by_rounding, _MOST_REROUTED_SHARE * positions))


def _without_rerouted(errors: Floats, count: int) -> Floats:
    """Put the median in place of the `count` greatest errors that another choice of experts could have made."""
    candidates = np.flatnonzero(errors <= _GREATEST_REROUTED_ERROR)
    greatest = candidates[np.argsort(-errors[candidates])[:count]]
    remaining = errors.copy()
    remaining[greatest] = np.minimum(errors[greatest], np.median(errors))
    return remaining


def _share_of_update(difference: Floats, update: Floats) -> Floats:
    shares: Floats = np.linalg.norm(difference, axis=1) / update
    return np.nan_to_num(shares, nan=_NON_FINITE_ERROR, posinf=_NON_FINITE_ERROR)


def _judge_layer(errors: Floats, expected: Floats, excused: int) -> LayerError:
    """Judge a layer by its worst stretch, leaving out the errors of `excused` positions."""
    typical = np.median(expected)
    stretch_errors = _stretch_means(_without_rerouted(errors, excused))
    stretch_expected = np.maximum(_stretch_means(expected), typical)
    worst = int((stretch_errors / _error_limit(stretch_expected)).argmax())
    worst_error = float(stretch_errors[worst])
    worst_expected = float(stretch_expected[worst])

    departs_at = None
    if worst_error > _error_limit(worst_expected):
        beyond_limit = errors > _error_limit(np.maximum(expected, typical))
        departs_at = int(beyond_limit.argmax())
    return LayerError(worst_error, worst_expected, departs_at)


def _error_limit(expected: Any) -> Any:
    """The largest error that passes, for one expected error or for an array of them."""
    return _ERROR_FACTOR * expected + _ERROR_MARGIN


def _stretch_means(values: Floats) -> Floats:
    """Average over neighbouring positions. One token alone can magnify rounding, and a fault may begin late."""
    stretches = np.array_split(values, max(1, len(values) // _STRETCH))
    return np.array([stretch.mean() for stretch in stretches])
