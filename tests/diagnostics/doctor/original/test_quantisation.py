"""A tensor against its source, in each of llama.cpp's types, as its own quantiser makes them."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import tiny
from tokenglass.diagnostics.compare.original.quantisation_error import Extent, measure_every_row
from tokenglass.diagnostics.compare.original.tensor_pair import TensorPair, Transform
from tokenglass.engine.models.convert.shards import stored_tensors
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.native import ggml

ROWS = 32
WIDTH = 256
# For each type, a factor that must be told from its rounding.
FACTORS = {
    **dict.fromkeys(["Q8_0", "Q6_K", "Q5_K", "Q5_0", "Q5_1"], 0.97),
    **dict.fromkeys(["Q4_K", "Q4_1", "IQ4_NL", "IQ4_XS"], 0.95),
    **dict.fromkeys(["Q4_0", "Q3_K", "IQ3_S"], 0.9),
    **dict.fromkeys(["IQ3_XXS", "Q2_K", "IQ2_S"], 0.7),
    **dict.fromkeys(["IQ2_XS", "IQ2_XXS"], 0.6),
    **dict.fromkeys(["IQ1_M", "IQ1_S"], 2.0),
}
# Each needs a search table that takes seconds to build.
SLOW_TYPES = ("IQ2", "IQ1")
TYPES = [pytest.param(name, marks=pytest.mark.slow) if name.startswith(SLOW_TYPES) else name for name in FACTORS]


def weights(seed=0):
    """Random weights with heavier tails than a normal distribution's, as trained ones have."""
    return np.random.default_rng(seed).standard_t(6, (ROWS, WIDTH)).astype(np.float32) / 50


def importances(source):
    """By name: none, an uneven one, and one under which the columns with the largest weights matter least."""
    uneven = np.exp(3 * np.random.default_rng(1).standard_normal(WIDTH))
    column_peaks = np.abs(source).max(axis=0)
    return {"none": None, "uneven": uneven, "against the largest": (column_peaks / column_peaks.min()) ** -6}


def quantise(values, kind, importance):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if importance is None and ggml.quantize_requires_imatrix(kind):
        importance = np.ones(WIDTH)
    if importance is not None:
        importance = importance.astype(np.float32)
    stored = np.empty((ROWS, WIDTH // block * block_bytes), np.uint8)
    imatrix = None if importance is None else importance.ctypes.data
    ggml.quantize_chunk(kind, values.ctypes.data, stored.ctypes.data, 0, ROWS, WIDTH, imatrix)
    return stored


@pytest.fixture
def mismatch(lab, tmp_path):
    """Quantises `values` into a GGUF, and says how that differs from `source`."""

    def measure(source, values, type_name, importance):
        kind = gguf.GGMLQuantizationType[type_name]
        save_file({"source": source}, tmp_path / "model.safetensors")
        writer = gguf.GGUFWriter(tmp_path / "tensor.gguf", "llama")
        writer.add_tensor("blk.0.ffn_up.weight", quantise(values, kind, importance), raw_dtype=kind)
        tiny.finish(writer)
        (tensor,) = read_header(tmp_path / "tensor.gguf").tensors
        pair = TensorPair(tensor, [stored_tensors(tmp_path)["source"]], head_size=2)
        return measure_every_row(lab, pair, Transform.UNCHANGED).mismatch

    return measure


@pytest.mark.parametrize("type_name", TYPES)
def test_a_healthy_tensor_passes_under_any_importance_matrix(type_name, mismatch):
    with_outliers = weights()
    with_outliers[3, 40] = 5
    with_outliers[20, 200] = -1
    with_outliers[7] = 0
    for source in (weights(), with_outliers):
        for name, importance in importances(source).items():
            assert mismatch(source, source, type_name, importance) is None, name


@pytest.mark.parametrize("type_name", TYPES)
def test_a_scaled_tensor_is_named_under_any_importance_matrix(type_name, mismatch):
    source = weights()
    factor = FACTORS[type_name]
    for name, importance in importances(source).items():
        found = mismatch(source, source * factor, type_name, importance)
        assert found and found.extent is Extent.SCALE, name
        stated = float(found.description.removeprefix("is about ").split()[0])
        assert stated == pytest.approx(factor, abs=abs(1 - factor) / 2), name


@pytest.mark.parametrize("type_name", ["Q8_0", "Q6_K", "Q4_K", "IQ4_XS", "Q3_K", "IQ3_XXS", "Q2_K"])
def test_a_wrong_row_is_named_under_any_importance_matrix(type_name, mismatch):
    source = weights()
    damaged = source.copy()
    damaged[9] = weights(seed=5)[9]
    for name, importance in importances(source).items():
        assert mismatch(source, damaged, type_name, importance).description == "differs in row 9", name
