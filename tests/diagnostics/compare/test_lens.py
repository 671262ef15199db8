import math

import pytest

from support import cli, damage
from support import tiny as generated
from tokenglass.diagnostics.compare.handles import lens
from tokenglass.engine import Engine, InputError


def test_the_last_layer_is_the_real_distribution_and_quantised_weights_read_as_f16(engine, starter, starter_f16):
    question = "What is the capital of France?"
    rough, fine = (
        cli("lens", "-m", each, "-t", 1, "--json", question).json["layers"] for each in (starter, starter_f16)
    )
    real = engine.chat(question, max_tokens=1).tokens[0].top[:3]
    assert [row["layer"] for row in rough] == list(range(30))
    assert [each["id"] for each in rough[-1]["top"][:3]] == [each.id for each in real]
    chances = [each["probability"] for each in rough[-1]["top"][:3]]
    assert chances == pytest.approx([math.exp(each.logprob) for each in real], abs=0.03)
    assert sum(a["top"][0]["id"] == b["top"][0]["id"] for a, b in zip(rough, fine, strict=True)) >= 26


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "mamba"])
def test_a_layer_predicts_what_a_model_that_ended_there_would(architecture, tiny, tmp_path):
    """With its last layer's outputs zeroed, the model does end one layer earlier."""
    path = damage.copy(tiny(architecture), tmp_path)
    ids = list(range(40, 60))
    last = {"llama": ["attn_output", "ffn_down"], "mamba": ["ssm_out"]}.get(architecture)
    for name in last or ["post_attention_norm", "post_ffw_norm", "post_norm"]:
        damage.tensor(path, f"blk.3.{name}.weight")[:] = 0
    with Engine(threads=1) as engine:
        whole, short = (
            engine.call(lens.predictions_by_layer, engine.settings.changed(model=str(each)), ids, [7, 8], 3)
            for each in (tiny(architecture), path)
        )
    for ours, real in zip(whole[2], short[3], strict=True):
        assert (ours.rank, [each.id for each in ours.top]) == (real.rank, [each.id for each in real.top])
        assert ours.top[0].probability == pytest.approx(real.top[0].probability, rel=0.01)


def test_a_second_configuration_is_marked_where_it_parts(tiny, tmp_path):
    other = damage.copy(tiny(), tmp_path)
    damage.tensor(other, "blk.2.ffn_down.weight")[:] = 0
    assert "▶  2" in cli("lens", "-m", tiny(), "--b", f"-m {other}", "Hello there").stdout
    same = cli("lens", "-m", tiny(), "--b", "-ub 8", "--json", "Hello there").json
    assert (same["first_layer"], len(same["reference_layers"])) == (None, 4)
    refused = cli("lens", "-m", tiny(), "--b", f"-m {tiny(vocabulary=300)}", "Hello")
    assert (refused.returncode, "differ in depth, width or vocabulary" in refused.stderr) == (2, True)


def test_a_model_that_the_lens_cannot_read_is_refused(tiny, tmp_path):
    lora = generated.adapter(tmp_path / "lora.gguf", [("output", 64, 260)])
    with Engine(model=tiny(), lora=str(lora), threads=1) as engine, pytest.raises(InputError, match="cannot read"):
        engine.call(lens.predictions_by_layer, engine.settings, [40, 41], [], 3)
