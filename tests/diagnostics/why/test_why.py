import io

import psutil
import pytest
from rich.console import Console

from support import cli, damage
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tokens.texts import PROSE
from tokenglass.diagnostics.why import explain
from tokenglass.diagnostics.why import report as why_report
from tokenglass.engine import Engine, EngineError, InputError, Message, Request


def ask(engine, text, **values):
    recording = Recording(request=Request([Message("user", text)], engine.settings.changed(values)))
    return traces.load(record(engine, recording).trace)


def small(path, **values):
    return Engine(model=str(path), threads=1, max_tokens=12, ignore_eos=True, seed=1, **values)


def test_a_healthy_reply(engine):
    trace = ask(engine, "What is the capital of France?", max_tokens=10).trace
    result = cli("why", trace, "--json")
    found = result.json
    assert (result.returncode, found["verdict"]) == (0, "healthy")
    assert (found["setting"], found["first_token"], found["first_layer"]) == (None, None, None)


def test_the_expected_loss_of_a_small_cache_is_not_a_fault(engine, sound_file):
    reply = ask(engine, "Describe the sea.", cache_type_k="q4_0", cache_type_v="q4_0", seed=1)
    assert explain(engine, reply).verdict == "healthy"


@pytest.mark.slow
def test_the_long_prompt_failure_on_the_starter(starter, plant, threads):
    plant("layer=12 batch_over=40")
    with Engine(model=str(starter), threads=threads, flash_attn="off", draft="off", context=256) as engine:
        found = explain(engine, ask(engine, PROSE[:100], temperature=0, max_tokens=3))
    assert (found.verdict, found.setting, found.flag) == ("runtime", "ubatch", "-ub 32")
    assert (found.first_token, found.first_layer, found.first_position) == (0, 12, 0)
    console = Console(file=io.StringIO(), width=80)
    console.print(why_report.render(found, 80))
    assert all(text in console.file.getvalue() for text in ("Verdict: runtime", "by token", "by layer", "█"))


@pytest.mark.parametrize(
    ("fault", "setting", "flag", "token", "layer"),
    [
        ("layer=2 flash from=125", "flash_attn", "-fa off", 7, 2),
        ("layer=3 flash", "flash_attn", "-fa off", 0, 3),
        ("layer=1 flash nan", "flash_attn", "-fa off", 0, 1),
        ("layer=0 batch_over=70", "ubatch", "-ub 64", 0, 0),
        ("layer=1 batch_over=1 from=50", "ubatch", "-ub 1", 0, 1),
    ],
)
def test_a_runtime_fault_is_traced_to_its_setting_token_and_layer(tiny, plant, fault, setting, flag, token, layer):
    plant(fault)
    with small(tiny()) as engine:
        found = explain(engine, ask(engine, PROSE[:100]))
    assert (found.verdict, found.setting, found.flag) == ("runtime", setting, flag)
    assert (found.first_token, found.first_layer) == (token, layer)


@pytest.mark.parametrize("watch", ["auto", "off"])
def test_stale_input_is_traced_to_the_earlier_request(tiny, plant, watch):
    plant("stale=embd")
    with small(tiny(), watch=watch) as engine:
        ask(engine, "first")
        engine.reset()
        found = explain(engine, ask(engine, PROSE[:90]))
        assert (found.verdict, found.setting, found.first_layer) == ("runtime", "reuse_context", 0)
        assert "stale_input" not in [f.kind for f in ask(engine, PROSE[:90], reuse_context=False).findings]


def test_a_fault_that_has_gone_is_still_the_runtimes(tiny, plant, monkeypatch):
    plant("layer=1")
    with small(tiny()) as engine:
        reply = ask(engine, "hi")
    monkeypatch.delenv("FAULT")
    with Engine() as engine:
        found = explain(engine, reply)
    assert (found.verdict, found.setting, "right result now" in found.summary) == ("runtime", None, True)


def test_a_crash_is_traced_to_the_setting_that_avoids_it(tiny, plant):
    plant("layer=1 flash abort")
    with small(tiny()) as engine:
        with pytest.raises(EngineError):
            ask(engine, "hi")
        found = explain(engine, traces.load(traces.find(None)))
    assert (found.verdict, found.setting) == ("runtime", "flash_attn")


def test_a_trace_that_was_cut_short_is_neither_a_crash_nor_healthy(engine, sound_file):
    trace = ask(engine, "Hi there", temperature=0, max_tokens=6).trace
    trace.write_bytes(trace.read_bytes().rpartition(b'{"type":"token"')[0])
    assert explain(engine, traces.load(trace)).verdict == "inconclusive"


def test_a_kill_from_outside_is_not_the_runtimes_fault(engine, sound_file):
    recording = Recording(
        request=Request([Message("user", "Count.")], engine.settings.changed(max_tokens=99, seed=1, ignore_eos=True))
    )
    pid = engine.pid or (engine.load() and engine.pid)
    with pytest.raises(EngineError, match="from outside"):
        record(engine, recording, lambda event: recording.tokens[:1] == [event] and psutil.Process(pid).kill())
    found = explain(engine, traces.load(recording.trace))
    assert (found.verdict, "killed from outside" in found.summary) == ("inconclusive", True)
    assert "computation" in found.ruled_out


def test_a_crash_in_mid_reply_is_met_again(tiny, plant):
    plant("layer=1 flash abort from=30")
    with small(tiny()) as engine:
        with pytest.raises(EngineError):
            ask(engine, "hi", max_tokens=50)
        assert explain(engine, traces.load(traces.find(None))).setting == "flash_attn"


def test_a_fault_is_placed_despite_a_lossy_cache(tiny, plant):
    plant("layer=2 batch_over=70")
    with small(tiny(), cache_type_k="q5_0") as engine:
        found = explain(engine, ask(engine, PROSE[:100]))
    assert (found.setting, found.first_layer) == ("ubatch", 2)


def test_a_damaged_file_is_blamed_and_a_changed_one_refused(tiny, tmp_path):
    path = damage.copy(tiny(), tmp_path)
    damage.tensor(path, "output.weight").view("f4")[5, 0] = float("nan")
    with small(path) as engine:
        reply = ask(engine, "hi")
        found = explain(engine, reply)
        assert (found.verdict, "output.weight" in found.summary) == ("model_file", True)
        with pytest.raises(InputError, match="not the file that gave this reply"):
            explain(engine, reply, model=tiny("mamba"))


def test_sampling_is_blamed_for_what_a_high_temperature_drew(engine, sound_file):
    found = explain(engine, ask(engine, "Hi there", temperature=5, top_k=0, top_p=1, min_p=0, seed=1, max_tokens=16))
    assert (found.verdict, found.setting) == ("sampling", "temperature")


def test_a_prompt_that_holds_the_fault_is_blamed(engine, sound_file):
    reply = ask(engine, "caf\ufffd " * 5 + "caf", raw=True, temperature=0, max_tokens=8)
    assert explain(engine, reply).verdict == "prompt"


def test_what_nothing_else_explains_is_the_models_own(tiny, sound_file):
    with Engine(model=tiny(), threads=1, max_tokens=40, seed=1) as engine:
        assert explain(engine, ask(engine, "hi")).verdict == "model"
