"""Opening a checkpoint as a GGUF's original, and refusing one that is another model or a fine-tune."""

import re
from statistics import median

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.compare.original.quantisation_error import (
    matching_transform,
    measure_sample,
    readable_pairs,
)
from tokenglass.diagnostics.compare.original.source import Original
from tokenglass.diagnostics.compare.original.tensor_pair import TensorPair
from tokenglass.engine.models.sources.original import fetch
from tokenglass.engine.worker.lab import Lab

_FEWEST_SAMPLED_TENSORS = 23  # of the matrices, and of the norms, where there are that many
_NEARLY_ALL = 0.8  # of the tensors: a fault stays within some kinds of them, and another model differs in nearly all
# These three are median relative errors.
_FINE_TUNED_NORM_ERROR = 0.2  # norms that differ by less are a fine-tune's
_REQUANTISED_MATRIX_ERROR = 0.5  # matrices that differ by more are beyond a rough requantisation
_UNRELATED_MATRIX_ERROR = 0.7


def open_original(lab: Lab, settings: Settings, spec: str) -> Original:
    """Open a repository or folder as the model's original, downloading it if need be. A different model is refused."""
    key = ("original", spec, lab.identity(settings))
    if key not in lab.memo:
        candidate = Original(spec, fetch(spec, lab.progress), lab.header(settings))
        difference = _why_it_is_another_model(lab, candidate)
        if difference:
            raise InputError(f"{spec} is a different model from {candidate.header.name}: {difference}")
        lab.memo[key] = candidate
    original: Original = lab.memo[key]
    return original


def _why_it_is_another_model(lab: Lab, original: Original) -> str | None:
    """Say how the checkpoint differs from the GGUF, if it does in a way that no faulty conversion would."""
    width_difference = _width_difference(original)
    if width_difference and original.known_family:
        return width_difference

    pairs = readable_pairs(lab, original)
    depth_difference = _depth_difference(original)
    if not pairs and original.known_family:
        if depth_difference:
            return depth_difference
        gguf_names = {tensor.name for tensor in original.header.tensors}
        if original.sources.keys() - gguf_names:
            return "they have no tensor in common"

    weight_difference = _weight_difference(lab, original, pairs)
    if weight_difference:
        return depth_difference or weight_difference
    return None


def _width_difference(original: Original) -> str | None:
    embeddings = next((tensor for tensor in original.header.tensors if tensor.name == "token_embd.weight"), None)
    if original.width and embeddings and embeddings.shape[0] != original.width:
        return f"it is {original.width} wide, and the GGUF {embeddings.shape[0]}"
    return None


def _depth_difference(original: Original) -> str | None:
    """Compare config.json's number of layers with the number that the GGUF has tensors for."""
    gguf_layers = set()
    for tensor in original.header.tensors:
        match = re.match(r"blk\.(\d+)\.", tensor.name)
        if match:
            gguf_layers.add(match[1])
    layers = original.number("num_hidden_layers", "n_layer")
    if layers and layers != len(gguf_layers):
        return f"it has {layers} layers, and the GGUF {len(gguf_layers)}"
    return None


def _weight_difference(lab: Lab, original: Original, pairs: list[TensorPair]) -> str | None:
    """Compare a sample of the matrices and of the norms, and say how they differ if nearly all of them do."""
    matrices = _evenly_spaced([pair for pair in pairs if pair.row_count > 1])
    norms = _evenly_spaced([pair for pair in pairs if pair.row_count == 1 and "norm" in pair.kind])
    lab.progress("Comparing with the original")
    matrices_differ = _nearly_all_differ(lab, matrices)
    norms_differ = _nearly_all_differ(lab, norms)

    if norms_differ:  # norms are never quantised, so they show even a light fine-tune
        another_model = matrices_differ or _median_error(lab, original, norms) < _FINE_TUNED_NORM_ERROR
    else:  # with equal norms, the matrices may only have been requantised roughly
        another_model = matrices_differ and _median_error(lab, original, matrices) > _REQUANTISED_MATRIX_ERROR
    if not another_model:
        return None

    matrix_error = _median_error(lab, original, matrices) if matrices else None
    if matrix_error is None or matrix_error > _UNRELATED_MATRIX_ERROR:
        return "their weights are unrelated"
    return f"nearly every tensor differs, by about {matrix_error:.0%}, as between a model and its fine-tune"


def _evenly_spaced(pairs: list[TensorPair]) -> list[TensorPair]:
    stride = max(1, len(pairs) // _FEWEST_SAMPLED_TENSORS)
    return pairs[::stride]


def _nearly_all_differ(lab: Lab, pairs: list[TensorPair]) -> bool:
    """Whether no usual transform makes the GGUF's tensor from its source, in nearly all of these pairs."""
    if not pairs:
        return False
    different = [pair for pair in pairs if matching_transform(lab, pair) is None]
    return len(different) / len(pairs) > _NEARLY_ALL


def _median_error(lab: Lab, original: Original, pairs: list[TensorPair]) -> float:
    return median(measure_sample(lab, pair, original.transform(pair)).error for pair in pairs)
