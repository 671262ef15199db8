"""llama.cpp's flags for adapting a model and placing it, on the real library."""

import subprocess
import sys

import psutil
import pytest

from support import cli
from support import tiny as generated
from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, Message, Request


@pytest.fixture(scope="module")
def small(tiny):
    with Engine(model=tiny(), threads=1, max_tokens=4, ignore_eos=True, seed=1) as engine:
        yield engine


def first(engine, **values):
    engine.reset()
    return [(each.id, each.logprob) for each in engine.chat("x" * 200, **values).tokens[0].top]


def ask(engine, text, **values):
    return record(engine, Recording(request=Request([Message("user", text)], engine.settings.changed(values))))


@pytest.mark.parametrize(
    ("values", "same"),
    [
        ({"rope_freq_base": 500}, {"override_kv": "llama.rope.freq_base=float:500"}),
        ({"yarn_attn_factor": 2}, {"override_kv": "llama.rope.scaling.attn_factor=float:2"}),
        ({"rope_scale": 4}, {"rope_freq_scale": 0.25}),
        ({"rope_scale": 4, "rope_scaling": "yarn", "yarn_ext_factor": 0}, {"rope_scale": 4}),
    ],
)
def test_two_spellings_of_one_change_give_the_same_logits(small, values, same):
    assert first(small, **values) == first(small, **same) != first(small)


@pytest.mark.parametrize("values", [{"yarn_orig_ctx": 64}, {"yarn_beta_fast": 2}, {"yarn_beta_slow": 16}])
def test_each_yarn_setting_acts(small, values):
    yarn = {"rope_scaling": "yarn", "rope_scale": 4}
    assert first(small, **yarn, **values) != first(small, **yarn) != first(small, rope_scale=4)


def test_how_the_file_is_read_changes_nothing(small):
    usual = first(small)
    assert first(small, mmap=False) == usual and str(small.settings.model) not in maps(small)
    assert first(small, mlock=True) == usual and str(small.settings.model) in maps(small)


def maps(engine):
    large = [each.path for each in psutil.Process(engine.pid).memory_maps() if each.rss > 256 << 10]
    return " ".join(large)


def test_an_adapter_acts_by_its_scale_and_leaves_with_its_setting(small, tmp_path):
    lora = generated.adapter(tmp_path / "a.gguf")
    usual = first(small)
    whole = first(small, lora=str(lora))
    assert usual != whole != first(small, lora=f"{lora}:0.5")
    assert (first(small, lora=f"{lora}:0"), first(small)) == (usual, usual)
    assert [token for token, _ in first(small, lora=[f"{lora}:0.5"] * 2)] == [token for token, _ in whole]


def test_an_adapter_of_the_embeddings_is_no_stale_input(small, tmp_path):
    lora = generated.adapter(tmp_path / "a.gguf", [("token_embd", 260, generated.WIDTH)])
    reply = ask(small, "hello", lora=f"{lora}:0.7")
    assert {reading.matches for batch in reply.batches for reading in batch.readings} == {True}
    assert first(small, lora=str(lora)) != first(small)


def test_bad_values_are_refused_by_name(small, tiny, tmp_path):
    foreign = generated.adapter(tmp_path / "a.gguf", architecture="gemma4")
    misshapen = generated.adapter(tmp_path / "b.gguf", [("blk.0.attn_q", 32, 64)])
    for values, said in [
        ({"lora": str(tmp_path / "none.gguf")}, "none.gguf"),
        ({"lora": tiny()}, "not a LoRA adapter"),
        ({"lora": str(foreign)}, "arch"),
        ({"lora": str(misshapen)}, "shape"),
        ({"override_kv": "llama.rope.freq_base=int:5"}, "takes float, not int"),
        ({"override_kv": "llama.rope.freq_base=5"}, "KEY=TYPE:VALUE"),
        ({"override_kv": "a=str:" + "x" * 200}, "127 bytes"),
        ({"override_tensor": "exps"}, "PATTERN=DEVICE"),
        ({"override_tensor": "(=CPU"}, "regular expression"),
        ({"override_tensor": "exps=CUDA7"}, "CUDA7"),
        ({"logit_bias": "hello+1"}, "15043"),
        ({"logit_bias": "260+1"}, "ids end at 259"),
        ({"rope_scale": 2, "rope_freq_scale": 2}, "only one"),
        ({"chat_template_kwargs": "[1]"}, "JSON object"),
    ]:
        with pytest.raises(InputError, match=said):
            small.chat("hi", **values)
    assert cli("doctor", "-m", tiny(), "--lora", foreign, "--only", "file").returncode == 2


def test_what_can_have_no_effect_is_named(small, tiny):
    said = " ".join(small.chat("hi", swa_full=True, cpu_moe=True, override_kv="llama.rope.frq_base=float:5").notices)
    assert [word for word in ("--swa-full", "cpu_moe", "llama.rope.frq_base") if word not in said] == []
    assert "--yarn-attn-factor" in small.chat("hi", rope_scaling="yarn", yarn_attn_factor=2).notices[0]
    assert "no RoPE" in small.chat("hi", model=tiny("mamba"), rope_scale=2).notices[0]
    assert small.chat("hi", override_kv="tokenizer.ggml.add_bos_token=bool:true").prompt.ids[0] == generated.BOS


def test_a_full_window_costs_memory_and_rewinds_anywhere(small, tiny):
    sizes = []
    for full in (False, True):
        options = {"model": tiny("gemma4"), "swa_full": full, "ubatch": 32, "raw": True}
        small.chat("a" * 50 + "d" * 900, **options)
        reply = small.chat("a" * 50 + "c", **options)
        sizes.append(reply.loaded.kv_bytes)
        assert reply.cached_tokens == 50 * full
    assert sizes[0] < sizes[1]


def test_diff_varies_each_kind_of_flag(tiny, tmp_path):
    lora = generated.adapter(tmp_path / "a.gguf")
    side = f"--no-mmap --lora {lora} --override-kv llama.rope.freq_base=float:9 --swa-full -nkvo rope_scale=2"
    found = cli("diff", "-m", tiny(), "-t", 1, "--tokens", 40, "--b", side, "--json").json
    assert found["diverges"] and found["b"] == {
        **{"mmap": False, "lora": [str(lora)], "override_kv": ["llama.rope.freq_base=float:9"]},
        **{"swa_full": True, "kv_offload": False, "rope_scale": 2},
    }


@pytest.mark.parametrize(
    ("architecture", "fault", "values", "flag"),
    [("llama", "load_mode=0", {"mmap": False}, "--mmap"), ("gemma4", "swa_full", {"swa_full": True}, "--no-swa-full")],
)
def test_why_blames_the_flag_that_a_fault_comes_with(tiny, plant, architecture, fault, values, flag):
    plant(f"layer=1 {fault}")
    with Engine(model=tiny(architecture), threads=1, max_tokens=6, ignore_eos=True) as engine:
        found = explain(engine, ask(engine, "hello", **values))
    assert (found.verdict, found.setting, found.flag) == ("runtime", *values, flag)


@pytest.mark.slow
def test_the_file_is_not_blamed_for_an_override_or_an_adapter(engine, tmp_path):
    settings = engine.settings.changed(override_kv="llama.attention.layer_norm_rms_epsilon=float:0.5")
    (result,) = examine(engine, settings, ["file.metadata"])
    assert (result.status, result.evidence["setting"], result.advice) == (
        "fail",
        "override_kv",
        "Leave out --override-kv.",
    )
    lora = generated.adapter(tmp_path / "a.gguf", [("blk.2.ffn_down", 1536, 576)], strength=3)
    found = explain(engine, ask(engine, "Hello", lora=str(lora), max_tokens=6))
    assert (found.verdict, found.setting) == ("model_file", "lora") and "adapter" in found.summary


def test_a_settings_file_takes_a_table_of_template_variables():
    assert Settings(chat_template_kwargs={"a": 1}).chat_template_kwargs == '{"a": 1}'


def test_a_retrained_or_deleted_adapter_is_named(tiny, tmp_path):
    lora = generated.adapter(tmp_path / "a.gguf")
    cli("run", "-m", tiny(), "-t", 1, "-n", 3, "--lora", lora, "--save", "hi")
    generated.adapter(lora, strength=1)
    why = cli("why")
    assert (why.returncode, "has changed" in why.stderr) == (2, True)
    assert cli("trace", "replay", "--json").json["changed"] == ["the adapters"]
    again = "run", "--continue", "-t", 1, "-n", 1, "more"
    assert cli(*again, "--json").json["settings"]["lora"] == {"value": [str(lora)], "origin": "the conversation"}
    lora.unlink()
    assert "The last reply had lora" in cli(*again).stderr


def test_a_stretched_context_is_judged_by_its_scale(small):
    assert small.chat("hi", context=4096, rope_scale=2).notices == []
    assert "stretched 2 times" in small.chat("hi", context=8192, rope_scale=2).notices[0]


def test_diff_shows_what_a_sampler_does_to_the_distribution(tiny):
    found = cli("diff", "-m", tiny(), "-t", 1, "--tokens", 20, "--b", "--logit-bias 7+100", "--json").json
    assert not found["diverges"] and found["sampler"]["probability_moved"] == pytest.approx(1, abs=0.02)
    shown = cli("diff", "-m", tiny(), "-t", 1, "--tokens", 20, "--b", "--top-n-sigma 0.01").stdout
    assert "260 tokens for A and 1 for B" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="only there are they given back")
def test_the_originals_of_repacked_weights_do_not_stay_resident(tiny, tmp_path):
    code = "import sys; from tokenglass.engine.native.quantise import quantise; quantise(*sys.argv[1:], 2)"  # Q4_0
    path = tmp_path / "q4.gguf"
    subprocess.run([sys.executable, "-c", code, tiny(vocabulary=200_000), path], check=True)
    with Engine(model=str(path), threads=1, watch="off") as engine:
        logs = []
        engine.load(logs.append)
        if not any("REPACK model" in getattr(event, "text", "") for event in logs):
            pytest.skip("this CPU repacks nothing")
        assert sum(each.rss for each in psutil.Process(engine.pid).memory_maps() if each.path == str(path)) < 1 << 20
