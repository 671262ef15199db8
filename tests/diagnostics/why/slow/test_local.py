"""`why --slow` on local replies. The faults are real, and so large on a tiny model that noise cannot hide them."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from support import cli, needs_openmp, rpc
from support.slow import decided
from tokenglass.configs import per_model
from tokenglass.diagnostics.bench import scenario
from tokenglass.diagnostics.bench.pace import Profile
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.slow import causes
from tokenglass.diagnostics.why.slow.inquiry import Inquiry
from tokenglass.diagnostics.why.slow.local import SlowLocalReply
from tokenglass.diagnostics.why.slow.rulings import Blamed, Minor, RuledOut, Suspected
from tokenglass.diagnostics.why.slow.verdict import explain_slow
from tokenglass.engine import Engine, InputError, Message, Request, Settings, ignore
from tokenglass.engine.events import Failed
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.native import hardware
from tokenglass.engine.system import instructions
from tokenglass.engine.system.machine import allowed_cpus

LONG = scenario.words(150)
USUAL = {"threads": 1, "max_tokens": 40, "ignore_eos": True, "seed": 1, "draft": "off", "raw": True}


@pytest.fixture(scope="module")
def engine():
    with Engine() as opened:
        yield opened


def reply(engine, model, prompt="a", **values):
    messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    return record(engine, Recording(request=Request(messages, Settings(model=str(model), **USUAL | values))))


def fresh_reply(engine, model, prompt="a", **values):
    engine.reset()
    return reply(engine, model, prompt, **values)


def inquiry_into(engine, recording):
    return Inquiry(SlowLocalReply(engine, recording, Log(ignore), None))


def rule(cause, engine, recording):
    return decided(cause, inquiry_into(engine, recording))


@contextmanager
def busy_machine():
    with ExitStack() as stack:
        for cpu in 5 * list(allowed_cpus()):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
            if sys.platform != "darwin":  # a scheduler may at first leave one CPU to the model
                psutil.Process(process.pid).cpu_affinity([cpu])
        yield


def test_a_healthy_reply_is_at_its_limit_with_every_figure(idle, engine, tiny):
    recording = fresh_reply(engine, tiny())
    recording.done.other_load = 0
    recording.batches.clear()  # their times may be long, if the other tests held them up
    recording.done.prefill_ms = 0
    explanation = explain_slow(engine, recording)
    assert (explanation.verdict, explanation.cause) == ("healthy", "limit"), explanation.summary
    unmeasured = {"memory"} if sys.platform == "win32" else set()
    assert set(explanation.ruled_out) == set(causes.CAUSES) - unmeasured
    ceiling = explanation.speed.ceiling
    assert ceiling.limit_per_second == ceiling.bandwidth / (ceiling.weight_bytes + ceiling.cache_bytes)
    assert explanation.speed.profile.by_operation


def test_the_command_names_a_micro_batch_of_one_and_where_it_was_set(tiny):
    per_model.save("tiny", read_header(Path(tiny())).fingerprint, {"ubatch": 1})
    cli("run", "-m", tiny(), "-t", 1, "-n", 2, LONG)
    result = cli("why", "--slow", "--json")
    assert (result.returncode, result.json["verdict"], result.json["cause"]) == (1, "setup", "batch")
    assert result.json["flag"] == "-ub 512"
    assert "saved for this model" in result.json["advice"]
    time = result.json["speed"]["time"]
    parts = [time[f"{part}_ms"] for part in ("load", "wait", "prefill", "decode")]
    assert sum(parts) == pytest.approx(time["total_ms"])


def test_slow_goes_with_no_report():
    result = cli("why", "--slow", "--report")
    assert (result.returncode, "--slow goes with none of" in result.stderr) == (2, True)


def test_a_reply_without_times_is_refused(engine):
    recording = Recording(request=Request([], Settings()))
    recording.add(Failed("no such model", "other"))
    with pytest.raises(InputError, match="has no times"):
        explain_slow(engine, recording)


@needs_openmp
def test_too_many_threads(idle, engine, tiny):
    ruling = rule("threads", engine, fresh_reply(engine, tiny(), threads=12 * len(allowed_cpus())))
    assert isinstance(ruling, Blamed)
    assert ruling.changes["threads"] <= len(allowed_cpus())


def test_a_small_micro_batch_is_no_cause_when_the_prompt_took_little_of_the_time(idle, engine, tiny):
    assert isinstance(rule("batch", engine, fresh_reply(engine, tiny(), LONG[:24], ubatch=1, max_tokens=1500)), Minor)


def test_load_is_blamed_while_it_lasts_and_once_it_is_gone(engine, tiny, request):
    quiet = fresh_reply(engine, tiny())
    quiet.done.other_load = 0
    with busy_machine():
        recording = fresh_reply(engine, tiny(), max_tokens=1200)
        assert isinstance(rule("contention", engine, recording), Blamed)
        assert "reply was not crowded" in rule("contention", engine, quiet).sentence
    request.getfixturevalue("idle")
    assert "Nothing needs to change" in rule("contention", engine, recording).advice


def test_a_changed_system_prompt_misses_the_cache(idle, engine, tiny):
    def turn(system, *more):
        messages = [Message("system", system), Message("user", LONG), *more]
        return reply(engine, tiny(), messages, raw=False, max_tokens=2)

    engine.reset()
    turn("It is noon.")
    pasted_again = [Message("assistant", "Yes."), Message("user", LONG)]
    assert isinstance(rule("cache", engine, turn("It is noon.", *pasted_again)), RuledOut)

    turn("It is noon.")
    inquiry = inquiry_into(engine, turn("It is night.", Message("assistant", "Yes."), Message("user", "Go on.")))
    assert isinstance(decided("cache", inquiry), Blamed)
    time = inquiry.reply.speed.time
    assert 0.8 * time.prefill_ms < time.cache_miss_ms < time.prefill_ms


def test_another_prompt_is_no_miss(idle, engine, tiny):
    fresh_reply(engine, tiny(), LONG)
    assert isinstance(rule("cache", engine, reply(engine, tiny(), LONG[::-1])), RuledOut)


def test_no_reuse_is_blamed_only_for_a_later_turn(idle, engine, tiny):
    chat = [Message("user", LONG), Message("assistant", "Yes."), Message("user", "Go on.")]
    values = {"reuse_context": False, "raw": False, "max_tokens": 2}
    assert isinstance(rule("cache", engine, reply(engine, tiny(), chat[:1], **values)), RuledOut)
    assert "--no-reuse-context" in rule("cache", engine, reply(engine, tiny(), chat, **values)).advice


def test_a_draft_model_as_large_as_its_target_loses_and_a_lookup_in_a_loop_does_not(idle, engine, tiny):
    losing = fresh_reply(engine, tiny(), 2 * LONG, model_draft=tiny(), max_tokens=1)
    assert rule("draft", engine, losing).changes == {"model_draft": None}
    looping = fresh_reply(engine, tiny(), draft="lookup", logit_bias="97+100", max_tokens=300)
    assert looping.done.accepted > 200
    assert isinstance(rule("draft", engine, looping), RuledOut)


@pytest.mark.skipif(sys.platform != "linux", reason="the fault is planted through Linux's madvise")
def test_weights_that_are_evicted(idle, tiny, plant, pytestconfig):
    file = pytestconfig.rootpath / "build" / f"paged-{os.getpid()}.gguf"  # the folder of tests may be in memory
    file.parent.mkdir(exist_ok=True)
    shutil.copyfile(tiny(vocabulary=8000), file)
    with file.open("rb") as copy:
        os.fsync(copy.fileno())  # a page that is not yet written cannot be evicted
    plant("paged")
    try:
        with Engine() as engine:
            ruling = rule("memory", engine, reply(engine, file))
    finally:
        file.unlink()
    assert isinstance(ruling, Blamed)


@pytest.mark.skipif("RPC" not in hardware.backends(), reason="this build of llama.cpp has no RPC backend")
def test_a_device_that_is_slower_than_the_cpu(idle, tiny):
    with rpc.server() as (endpoint, _), Engine() as engine:
        assert isinstance(rule("offload", engine, reply(engine, tiny(), rpc=endpoint, gpu_layers=0)), RuledOut)
        inquiry = inquiry_into(engine, reply(engine, tiny(), rpc=endpoint, gpu_layers=3))
        assert decided("offload", inquiry).flag == "-ngl 0"
        assert set(inquiry.reply.profile().by_device) == {"CPU", "RPC0"}


@pytest.mark.parametrize(("cpu_ms", "kind"), [(9, Blamed), (1, RuledOut)])
def test_layers_that_do_not_fit_are_blamed_if_they_take_the_time(idle, engine, tiny, cpu_ms, kind):
    inquiry = inquiry_into(engine, fresh_reply(engine, tiny()))
    inquiry.reply.device_share = 0.5
    inquiry.reply.speed.profile = Profile("decode", {}, [], {"CPU": cpu_ms, "CUDA0": 1}, 1)
    assert isinstance(causes.offload(inquiry), kind)


def test_a_gpu_or_instructions_that_the_build_cannot_use_leave_the_verdict_open(idle, engine, tiny, monkeypatch):
    monkeypatch.setattr(causes, "gpus_present", lambda: {"NVIDIA": "CUDA"})
    monkeypatch.setattr(instructions, "_cpu_flags", lambda: {"avx2"})
    recording = fresh_reply(engine, tiny())
    recording.loaded = replace(recording.loaded, build="llama-cpp-python 0.3.38, CPU : SSE3 = 1 | OPENMP = 1")
    recording.done.other_load = 0
    assert isinstance(rule("offload", engine, recording), Suspected)
    explanation = explain_slow(engine, recording)
    assert (explanation.verdict, explanation.cause) == ("inconclusive", None)
    assert "lacks AVX2" in explanation.reasons["build"]
