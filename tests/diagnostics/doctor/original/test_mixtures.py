"""What `original.layers` allows a mixture of experts, without transformers. tests/zoo runs real ones."""

import numpy as np
import pytest

from tokenglass.diagnostics.compare.original.activations import judge_layers
from tokenglass.diagnostics.compare.original.rounding import NO_ROUNDING, ModelRoundings, Rounding
from tokenglass.diagnostics.compare.original.tensor_names import TensorNames

EIGHT_BITS = Rounding(127.5, 32)
SIX_BITS = Rounding(31.5, 256)
THREE_BITS = Rounding(3.5, 256)
TWO_BITS = Rounding(1.5, 256)
MIXED_FILE = {
    "token_embd.weight": EIGHT_BITS,
    "output.weight": SIX_BITS,
    "blk.0.attn_q.weight": EIGHT_BITS,
    "blk.0.ffn_gate_inp.weight": NO_ROUNDING,
    "blk.0.ffn_gate_exps.weight": SIX_BITS,
    "blk.0.ffn_up_exps.weight": THREE_BITS,
    "blk.0.ffn_down_exps.weight": SIX_BITS,
    "blk.1.ffn_down_exps.weight": TWO_BITS,
}


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
@pytest.mark.parametrize(
    ("parameter", "rounding"),
    [
        ("model.layers.0.mlp.experts.gate_up_proj", THREE_BITS),
        ("model.layers.0.mlp.experts.down_proj", SIX_BITS),
        ("model.layers.1.mlp.experts.down_proj", TWO_BITS),
        ("model.layers.0.mlp.experts.3.down_proj.weight", SIX_BITS),
        ("model.layers.0.mlp.experts.down_proj_bias", NO_ROUNDING),
        ("model.layers.0.mlp.gate.weight", NO_ROUNDING),
        ("model.language_model.layers.0.self_attn.q_proj.weight", EIGHT_BITS),
        ("model.layers.0.unheard_of.weight", TWO_BITS),
    ],
)
def test_a_loaded_parameter_is_rounded_as_its_own_tensor_is(architecture, parameter, rounding):
    roundings = ModelRoundings(MIXED_FILE, TensorNames(architecture, 2))
    assert roundings.of_parameter(parameter) == rounding
    assert (roundings.embeddings, roundings.head) == (EIGHT_BITS, SIX_BITS)


def departures(positions, error, *, is_mixture):
    """Where each of two layers departs, if the second has this error at these positions."""
    expected = np.full((2, 160), 0.01)
    errors = expected.copy()
    errors[1, positions] = error
    return [layer.departs_at for layer in judge_layers(errors, expected, is_mixture=is_mixture)]


def test_only_a_mixture_is_excused_a_few_tokens_that_went_to_other_experts():
    assert departures([20, 90], 1.0, is_mixture=True) == [None, None]
    assert departures([20, 90], 1.0, is_mixture=False) == [None, 20]


def test_a_mixture_is_not_excused_many_tokens_or_an_error_that_no_expert_explains():
    assert departures(slice(5, None, 8), 1.0, is_mixture=True) == [None, 5]
    assert departures([20], 50.0, is_mixture=True) == [None, 20]
