"""Each check on a healthy model, and on a real fault that it knows nothing about."""

import json
import os

import psutil
import pytest
from rich.console import Console

from support import cli, damage
from support.tiny import CHATML, END
from tokenglass.diagnostics.doctor import report
from tokenglass.diagnostics.doctor.local import sampler
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Engine, Settings
from tokenglass.engine.models.sources.locate import tokenizer_json
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.native.lib import llama
from tokenglass.engine.worker.host import Host

RUNTIME = "length,state,backend"


def doctor(model, only="", quick=True, tokenizer=None, **values):
    with Engine(model=str(model), **{"threads": 1, **values}) as engine:
        results = examine(engine, engine.settings, only.split(",") if only else (), quick, tokenizer=tokenizer)
        return {result.id: result for result in results}


def having(status, results):
    return [name for name, result in results.items() if result.status == status]


def test_the_starter_passes_everything(starter, threads):
    tokenizer = str(tokenizer_json(STARTER))
    results = doctor(starter, tokenizer=tokenizer, threads=threads, context=256, batch=64, ubatch=32)
    unable = [name for name in results if name.startswith(("vision", "tools", "reasoning")) and name != "tools.schema"]
    assert having("skip", results) == ["weights.checksum", "backend.offload", "backend.cache", *unable]
    assert len(having("pass", results)) == len(results) - 3 - len(unable)
    assert results["length.boundaries"].evidence["noise_floor"] > 1e-4  # measured: Q8_0 rounds differently in batches
    assert results["quality.prose"].evidence["framed"]
    assert "| length.long | pass |" in report.markdown(list(results.values()), Settings(), {})


@pytest.mark.slow
def test_f16_without_flash_attention_passes_with_a_lower_floor(starter_f16):
    results = doctor(
        starter_f16, "length.chunked,state.edit,backend", context=256, ubatch=7, flash_attn="off", threads=2
    )
    assert having("pass", results) == ["length.chunked", "state.edit", "backend.loads"]
    assert having("skip", results) == list(results)[3:]
    assert results["length.chunked"].evidence["noise_floor"] < 1e-4


@pytest.mark.parametrize(
    ("architecture", "values"),
    [
        ("llama", {"flash_attn": "off", "ubatch": 100}),
        ("gemma4", {"batch": 64}),
        ("mamba", {"ubatch": 16, "batch": 48}),
    ],
)
@pytest.mark.slow
def test_other_architectures_pass_the_runtime_checks(tiny, architecture, values):
    results = doctor(tiny(architecture), f"{RUNTIME},sampler", quick=False, context=768, **values)
    skipped = {"backend.offload", "backend.cache"}
    if "flash_attn" in values:
        skipped.add("backend.flash_attention")
    assert having("pass", results) == [name for name in results if name not in skipped]
    assert len(results) == 14
    if architecture == "gemma4":
        assert {31, 33} <= set(results["length.boundaries"].evidence["lengths"])  # around the sliding window


@pytest.mark.slow
def test_a_q4_cache_is_a_warning_with_its_size(starter, threads):
    (result,) = doctor(starter, "backend.cache", threads=threads, cache_type_k="q4_0", cache_type_v="q4_0").values()
    assert result.status == "warn"
    assert 0.01 < result.evidence["mean_kl"] < 0.2


def test_a_cache_that_loses_everything_fails(tiny, plant):
    plant("layer=1 quantised")
    assert having("fail", doctor(tiny(), "backend", cache_type_k="q8_0")) == ["backend.cache"]


@pytest.mark.slow
def test_memory_is_bounded_with_a_large_vocabulary(tiny):
    with Engine(model=tiny(vocabulary=256_000), threads=1, context=256) as engine:
        assert [each.status for each in examine(engine, engine.settings, ["length.chunked"])] == ["pass"]
        assert psutil.Process(engine.pid).memory_info().rss < 450e6


def test_an_encoder_skips_the_generation_checks(minilm):
    results = doctor(minilm)
    assert having("fail", results) == []
    assert {name.split(".")[0] for name in having("pass", results)} == {
        "file",
        "weights",
        "tokenizer",
        "detokenizer",
        "embedding",
    }


def test_a_truncated_file_is_a_failed_check_and_a_missing_one_is_bad_input(tiny, tmp_path):
    path = damage.copy(tiny(), tmp_path)
    os.truncate(path, 100_000)
    result = cli("doctor", "-m", path, "--json", "--report", tmp_path / "report.md")
    assert (result.returncode, [c["status"] for c in result.json["checks"]][:3]) == (1, ["fail", "skip", "skip"])
    assert "truncated" in (tmp_path / "report.md").read_text()
    assert having("fail", doctor(path, "state")) == ["file.structure"]
    assert cli("doctor", "-m", tmp_path / "absent.gguf").returncode == 2
    assert cli("doctor", "-m", tiny(), "--only", "lenght").returncode == 2


def nan_in(name):
    return lambda path: damage.tensor(path, name).view("f4").__setitem__((0, 3), float("nan"))


@pytest.mark.parametrize(
    ("harm", "only", "check", "named"),
    [
        (lambda path: damage.set_value(path, "llama.block_count", "I", 5), "file", "file.loads", "blk.4"),
        (lambda path: damage.set_value(path, "tokenizer.ggml.eos_token_id", "I", 999), "file", "file.metadata", "999"),
        (nan_in("blk.2.ffn_norm.weight"), "weights", "weights.finite", "blk.2.ffn_norm.weight"),
        (nan_in("output.weight"), "quality.finite", "quality.finite", "not finite"),
        (lambda path: damage.set_token_type(path, END - 1, 1), "template", "template.markers", "<|im_start|>"),
        (lambda path: damage.set_token_type(path, 32, 4), "tokenizer", "tokenizer.round_trip", "English"),
        (lambda path: damage.set_token_type(path, 0xE5, 5), "detokenizer.stream", "detokenizer.stream", "Japanese"),
        (lambda path: damage.set_token_type(path, 259, 3), "detokenizer", "detokenizer.vocabulary", "ab"),
        (lambda path: None, "quality.prose", "quality.prose", "cannot predict"),
    ],
)
def test_a_damaged_file_fails_the_right_check(tiny, tmp_path, harm, only, check, named):
    path = damage.copy(tiny(), tmp_path)
    harm(path)
    results = doctor(path, only)
    assert having("fail", results) == [check]
    assert named in results[check].summary
    assert results[check].advice


@pytest.mark.slow
def test_damaged_copies_of_the_starter(starter, tmp_path, threads):
    path = damage.copy(starter, tmp_path)
    damage.set_value(path, "llama.rope.freq_base", "f", 10_000)
    damage.set_token_type(path, 7042, 4)  # ĠParis, no longer mapped back to bytes
    damage.tensor(path, "token_embd.weight")[49000, :2] = 0x00, 0x7E  # a block's scale becomes NaN
    results = doctor(path, "weights,detokenizer")
    assert having("fail", results) == ["weights.finite", "detokenizer.vocabulary"]
    damage.tensor(path, "token_embd.weight")[49000, :2] = 0
    assert "quality.copy_long" in having("fail", doctor(path, "quality.copy_long", threads=threads))
    path = damage.copy(starter, tmp_path)
    damage.unpermute(path)
    assert having("fail", doctor(path, "weights,quality.copy_short", threads=threads)) == ["quality.copy_short"]


def test_a_tokenizer_json_that_disagrees(starter, tmp_path):
    table = json.loads(tokenizer_json(STARTER).read_text(encoding="utf-8"))
    table["model"]["merges"] = table["model"]["merges"][:5000]
    other = tmp_path / "tokenizer.json"
    other.write_text(json.dumps(table))
    assert having("fail", doctor(starter, "tokenizer", tokenizer=str(other))) == ["tokenizer.agreement"]


@pytest.mark.parametrize(
    ("template", "check"),
    [
        ("{{ nothing.here }}", "template.renders"),
        (CHATML.replace("{{ m.content }}", ""), "template.renders"),
        ("{{ bos_token }}{{ bos_token }}" + CHATML, "template.bos"),
        (CHATML.replace("<|im_end|>", "<|bos|>"), "template.terminator"),
    ],
    ids=["error", "no content", "two bos", "terminator"],
)
def test_a_wrong_template(tiny, template, check):
    assert having("fail", doctor(tiny(template=template), "template"))[0] == check


@pytest.mark.parametrize(
    ("fault", "failed", "first", "cure"),
    [
        ("layer=1 batch_over=200", "length.boundaries", 201, "-ub 128"),
        ("layer=1 batch_over=1 from=300 flash", "length.boundaries", 301, "-fa off"),
        ("layer=1 batch_over=1 from=900", "length.long", 901, "-ub 1"),
        ("layer=1 batch_over=1 from=30", "length.chunked", 31, "-ub 1"),
    ],
)
def test_a_prefill_that_is_wrong_past_a_length_is_bisected(tiny, plant, fault, failed, first, cure):
    plant(fault)
    result = doctor(tiny(), failed, quick=False, context=1280)[failed]
    assert (result.status, result.evidence["first_bad_length"]) == ("fail", first)
    assert cure in result.advice


def test_a_long_prefill_is_checked_on_a_model_that_cannot_rewind(tiny, plant):
    plant("layer=1 batch_over=1 from=700")
    result = doctor(tiny("mamba"), "length.long", quick=False, context=1024)["length.long"]
    assert (result.status, result.evidence["first_bad_length"]) == ("fail", 701)


@pytest.mark.slow
def test_a_fault_past_a_position_in_every_batch_shape_is_found_by_copying(starter, plant, threads):
    plant("layer=12 from=60")
    result = doctor(starter, "length.long", threads=threads, context=256)["length.long"]
    assert (result.status, result.evidence["on_the_reference_too"]) == ("fail", True)
    assert 30 <= result.evidence["first_bad_length"] <= 60


@pytest.mark.parametrize(("architecture", "node"), [("llama", "embd"), ("gemma4", "inp_per_layer_selected")])
def test_stale_input_fails_the_state_checks_that_prefill_again_and_no_other(tiny, plant, architecture, node):
    plant(f"stale={node}")
    results = doctor(tiny(architecture), "state,backend", context=256)
    assert having("fail", results) == [f"state.{name}" for name in ("reset", "edit", "cancel", "recall")]
    assert "stale" in results["state.reset"].summary


def test_leftover_state_that_is_not_the_input_fails_by_its_logits(tiny, plant):
    plant("stale=l_out-1")
    result = doctor(tiny(), "state.reset")["state.reset"]
    assert (result.status, result.evidence["request"]) == ("fail", 2)


def test_a_rewind_that_corrupts_the_cache(tiny, plant):
    plant("rewind")
    assert having("fail", doctor(tiny(), "state.reset,state.rewind,state.recall")) == ["state.rewind"]


def test_the_state_checks_meet_the_cache_as_a_chat_would(tiny):
    cached = {name: result.evidence["cached"] for name, result in doctor(tiny(), "state").items()}
    assert [cached[f"state.{name}"] for name in ("reset", "rewind", "edit", "cancel")] == [0, 26, 20, 20]


def test_a_layer_that_is_wrong_under_flash_attention(tiny, plant):
    plant("layer=2 flash")
    assert having("fail", doctor(tiny(), RUNTIME, context=256)) == ["backend.flash_attention"]


def test_a_native_crash_fails_its_check_and_the_rest_go_on(tiny, plant):
    plant("layer=1 batch_over=200 abort")
    results = doctor(tiny(), "length.long,state.edit")
    assert (having("fail", results), having("pass", results)) == (["length.long"], ["state.edit"])
    assert "GGML_ASSERT(planted)" in results["length.long"].summary


def test_offload_that_was_not_obtained_is_a_warning(tiny):
    assert having("warn", doctor(tiny(), "backend.loads", gpu_layers=3, device="none")) == ["backend.loads"]


def test_a_sampler_that_ignores_a_setting_or_its_seed(starter, monkeypatch):
    exam = Exam(Host(lambda event, now=False: None), Settings(model=str(starter), threads=1, context=256))
    top_p = llama.llama_sampler_init_top_p
    dist = llama.llama_sampler_init_dist
    monkeypatch.setattr(llama, "llama_sampler_init_top_p", lambda p, keep: top_p(1.0, keep))
    monkeypatch.setattr(llama, "llama_sampler_init_dist", lambda seed: dist(llama.LLAMA_DEFAULT_SEED))
    settings = sampler.settings(exam)
    seed = sampler.seed(exam)
    exam.lab.close()
    assert (settings.status, settings.summary.endswith(": top_p."), seed.status) == ("fail", True, "fail")


def test_a_long_check_id_is_printed_whole():
    console = Console(width=80)
    with console.capture() as printed:
        console.print(report.table([Result("pass", "All is well. " * 9, id="detokenizer.dropped_characters")]))
    assert printed.get().split()[:3] == ["pass", "detokenizer.dropped_characters", "All"]


@pytest.mark.slow
def test_an_overconfident_model_is_judged_against_itself(starter, tmp_path, threads):
    """Logits eight times as large rank the tokens as before: a healthy model whose perplexity is in the thousands."""
    path = damage.copy(starter, tmp_path)
    damage.tensor(path, "output_norm.weight").view("f")[:] *= 8
    results = doctor(path, "quality.prose,length.chunked,backend.flash_attention", threads=threads, context=256)
    assert results["quality.prose"].evidence["perplexity"] > 6300
    assert (having("fail", results), having("warn", results)) == ([], ["quality.prose"])
    assert results["length.chunked"].evidence["noise_floor"] > 0.01  # above the cap that holds for other models
    rows = damage.tensor(path, "token_embd.weight")
    rows[:] = rows[::-1].copy()
    assert having("fail", doctor(path, "quality.prose", threads=threads)) == ["quality.prose"]


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
@pytest.mark.parametrize(
    ("fault", "first"), [("batch_over=100", 101), ("batch_over=511", 512), ("batch_over=1 from=900", 901)]
)
@pytest.mark.slow
def test_quick_finds_a_wrong_prefill_at_every_length(tiny, plant, architecture, fault, first):
    plant(f"layer=1 {fault}")
    results = doctor(tiny(architecture), "length", context=1024)
    assert {results[name].evidence["first_bad_length"] for name in having("fail", results)} == {first}
