"""Starts that really fail: of llama-server, of Ollama and of Tokenglass's own engine."""

import shutil
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from support import cli, damage, posix_only
from support.server import Response, ollama, scripted, stream
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.diagnostics.why.start_verdict import explain_failed_start
from tokenglass.diagnostics.why.subjects.flag_search import FlagSearch
from tokenglass.diagnostics.why.trials import Outcome
from tokenglass.engine import Engine, EngineError, InputError, Message, Request, Settings, connect, ignore
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.remote.launch import LaunchedServer
from tokenglass.engine.worker.handles import inspection

FLAGGED = f"{sys.executable} {Path(__file__).parents[3] / 'support' / 'flagged_server.py'} --port {{port}}"
HUGE_CONTEXT = 16_000_000


def why_launch(command, timeout=60):
    with closing(LaunchedServer(command, timeout)) as server:
        with pytest.raises(NeverCameUp) as caught:
            server.start()
        return explain_failed_start(server, caught.value, None, ignore)


def failed_reply(backend, text="Hello", **values):
    """The recording of a request, as its trace gives it back."""
    recording = Recording(request=Request([Message("user", text)], backend.settings.changed(values)))
    with suppress(EngineError, InputError):
        record(backend, recording)
    return traces.load(recording.trace)


@pytest.fixture
def serve(tiny):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH")
    return f"llama-server -m {tiny()} --port {{port}}"


def searched(flags, fails):
    def trial(kept):
        return Outcome.REPRODUCED if fails(set(kept)) else Outcome.CLEAN

    return FlagSearch(flags, trial).run()


def test_the_search_finds_a_pair_two_separate_faults_or_none():
    pair = searched("abcdefgh", lambda kept: {"b", "g"} <= kept)
    assert (pair.failing, pair.cures) == (["b", "g"], [["b"], ["g"]])
    two = searched("abcdefgh", lambda kept: bool({"b", "g"} & kept))
    assert (len(two.failing), two.cures) == (1, [["b", "g"]])
    always = searched("abc", lambda kept: True)
    assert (always.failing, always.cures) == ([], [])
    assert searched("abc", lambda kept: False) is None


def test_two_flags_that_conflict_are_found_among_others(serve):
    found = why_launch(f"{serve} -t 1 -ctv q4_0 --temp 0.5 -fa off")
    assert (found.verdict, found.cause, found.failing_flags) == ("setup", "flag", ["-ctv q4_0", "-fa off"])
    assert found.command == f"{serve} -t 1 --temp 0.5 -fa off"
    assert Path(found.log).is_file()


def crashing_server(folder, other_ending):
    """It dies of --a with --b. Only with --chatty does its log give the reason first, and it ends in a segfault."""
    script = folder / "llama-server"
    script.write_text(
        f"""#!/bin/sh
        case "$*" in
            *--a*--b*--chatty*) echo 'V cache quantization requires flash_attn'; kill -SEGV $$;;
            *--a*--b*) {other_ending};;
        esac
        exec {FLAGGED.removesuffix(" --port {port}")} "$@"
        """
    )
    script.chmod(0o755)
    return f"{script} --port {{port}} --a --b --chatty"


@posix_only("a POSIX shell")
@pytest.mark.parametrize(
    ("other_ending", "failing"),
    [
        ("kill -SEGV $$", ["--a", "--b"]),
        ("kill -ABRT $$", ["--a", "--b", "--chatty"]),
        ("echo 'cudaMalloc failed: out of memory'; kill -SEGV $$", ["--a", "--b", "--chatty"]),
    ],
)
def test_a_segfault_that_loses_the_end_of_its_log_is_the_same_failure(tmp_path, other_ending, failing):
    assert why_launch(crashing_server(tmp_path, other_ending)).failing_flags == failing


def test_a_switch_that_now_takes_a_value_is_given_one(serve):
    assert why_launch(f"{serve} -fa -t 1").command == f"{serve} -t 1 -fa on"


def test_a_variable_in_the_users_environment_is_found(serve, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "999")
    found = why_launch(f"{serve} -t 1")
    assert (found.cause, found.command) == ("flag", f"unset LLAMA_ARG_N_PARALLEL; {serve} -t 1")


def test_an_override_is_blamed_where_the_log_points_to_the_file(serve):
    found = why_launch(f"{serve} --override-kv llama.block_count=int:9")
    assert (found.verdict, found.cause, found.fix, found.command) == ("setup", "flag", None, serve)
    assert "loading model" in Path(found.log).read_text()


def test_flags_are_ruled_out_where_the_file_is_at_fault(serve, tiny, tmp_path):
    file = damage.rewrite(tiny(), tmp_path / "lacking.gguf", without=["output_norm.weight"])
    found = why_launch(f"{serve.replace(tiny(), str(file))} -c 256")
    assert (found.cause, found.ruled_out, found.command) == ("model_file", ["flag"], None)


def test_a_context_that_fits_is_seen_to_start(serve):
    found = why_launch(f"ulimit -v 6000000; {serve} -t 1 -c 8000000")
    assert (found.verdict, found.cause, found.failing_flags, found.setting) == (
        "setup",
        "memory",
        ["-c 8000000"],
        "context",
    )
    assert "7.6 GiB" in found.summary and found.command.endswith(found.flag)


def test_a_stray_word_is_not_ruled_out_as_a_flag(serve):
    found = why_launch(f"{serve.replace(' -m ', ' ')} -t 1")
    assert (found.cause, found.ruled_out, "goes after -m" in found.summary) == ("flag", [], True)


@posix_only("ulimit")
def test_a_limit_on_the_address_space_counts(starter):
    import resource

    limit = [6 << 30] * 2
    result = cli(
        "inspect", starter, "-c", 300_000, "--json", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit)
    )
    assert result.json["fits"] is False


def test_the_verdict_is_printed_with_status_125_and_a_good_start_is_healthy(serve):
    failed = cli("why", "--json", "--launch", f"{serve} --api-key hunter2hunter2 --frob")
    assert (failed.returncode, failed.json["cause"], failed.json["flag"]) == (125, "flag", "no --frob")
    assert failed.json["command"].endswith("--api-key KEY") and "hunter2" not in failed.stdout
    good = cli("why", "--json", "--launch", f"{serve} -t 1 --embeddings --pooling mean")
    assert (good.returncode, good.json["verdict"], good.json["cause"]) == (0, "healthy", None)


def test_another_command_quotes_the_cause_and_keeps_the_log(serve):
    result = cli("doctor", "--launch", f"{serve} --override-kv llama.block_count=int:9")
    assert (result.returncode, "missing tensor" in result.stderr) == (125, True)
    assert "loading model" in Path(result.stderr.split("its log is ")[1].split(",")[0]).read_text()


def test_a_command_that_is_no_server_is_not_a_bug():
    assert why_launch("no-such-server --port {port}").verdict == "setup"


@posix_only("a POSIX shell")
def test_a_command_that_ends_or_stays_silent_is_explained():
    assert "background" in why_launch("true {port} &").advice
    assert why_launch("echo strange {port}; exit 3").likeliest_lines[0].startswith("strange")
    assert why_launch("echo 'model loaded' {port}; sleep 60", timeout=0.3).cause == "port"


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "cause"), [("--dream", "server"), ("--nightmare 3", "crash")])
def test_an_unheard_of_flag_is_found_for_a_wrong_reply_and_for_a_crash(flag, cause):
    usual = f"{FLAGGED} -ngl 0 -fa off"
    with LaunchedServer(f"{usual} {flag}", 60) as server, connect(Settings(url=server.url, temperature=0)) as endpoint:
        found = explain(endpoint, failed_reply(endpoint), launched=server)
    assert (found.verdict, found.cause, found.failing_flags, found.command) == ("server", cause, [flag], usual)
    assert ("GGML_ASSERT" in (found.line or "")) == (cause == "crash")


@pytest.mark.parametrize(
    ("error", "status", "verdict", "cause"),
    [
        ("model requires more system memory (9.0 GiB) than is available (4.0 GiB)", 500, "setup", "memory"),
        ("llama runner process has terminated: CUDA error: no kernel image is available", 500, "setup", "device"),
        ("unable to load model: /nowhere", 500, "inconclusive", None),
        ("GGML_ASSERT(n > 0) failed", 500, "server", "crash"),
        ("cannot parse: I am out of memory", 500, "server", "request"),
        ("model 'tiny' not found", 404, "setup", "model_name"),
    ],
)
def test_a_servers_error_goes_through_the_same_rules(error, status, verdict, cause):
    with scripted(Response({"error": error}, status)) as server, connect(Settings(url=server.url)) as endpoint:
        found = explain(endpoint, failed_reply(endpoint, "I am out of memory"))
    assert (found.verdict, found.cause, "bug report" in found.advice) == (verdict, cause, verdict == "server")


def test_the_error_of_a_server_that_is_gone_is_still_explained():
    error = Response({"error": "cudaMalloc failed: out of memory"}, 500)
    with scripted(error) as server, connect(Settings(url=server.url)) as endpoint:
        recording = failed_reply(endpoint)
    assert cli("why", recording.trace, "--json").json["cause"] == "memory"
    with scripted(stream("Fine.")) as server, connect(Settings(url=server.url)) as endpoint:
        recording = failed_reply(endpoint)
    assert cli("why", recording.trace).returncode == 3


@pytest.mark.slow
def test_ollama_without_the_memory_or_the_model(starter, tmp_path):
    file = damage.rewrite(starter, tmp_path / "long.gguf", {"llama.context_length": HUGE_CONTEXT})
    with ollama(tmp_path, long=file) as url, connect(Settings(url=url, model="me/long", max_tokens=2)) as endpoint:
        memory = explain(endpoint, failed_reply(endpoint, context=HUGE_CONTEXT))
        unknown = explain(endpoint, failed_reply(endpoint, model="me/lung"))
    assert (memory.verdict, memory.cause, memory.setting) == ("setup", "memory", "context"), memory.steps
    assert f"Lower num_ctx from {HUGE_CONTEXT} to about" in memory.advice
    assert (unknown.cause, "has me/long:latest" in unknown.advice) == ("model_name", True)


@pytest.fixture(scope="module")
def worker():
    with Engine(threads=1) as engine:
        yield engine


def test_a_failed_local_load_is_tried_again_and_explained(worker, tiny, tiny_eyes, tmp_path):
    def why(model, **values):
        return explain(worker, failed_reply(worker, model=str(model), **values))

    new = why(damage.rewrite(tiny(), tmp_path / "new.gguf", {"general.architecture": "next"}))
    assert (new.verdict, new.cause, new.ruled_out) == ("setup", "unsupported", ["flag"])
    flags = why(tiny(), cache_type_v="q4_0", flash_attn="off", context=256)
    assert (flags.cause, flags.failing_flags) == ("flag", ["-fa off", "-ctv q4_0"])
    assert why(tiny(), lora=tiny()).failing_flags == [f"--lora {tiny()}"]
    assert why(tiny(), device="CUDA7").cause == "device"
    assert why(tiny_eyes()["mmproj"]).cause == "projector"
    assert why(tmp_path / "absent.gguf").cause == "model_name"

    cut = tmp_path / "cut.gguf"
    cut.write_bytes(Path(tiny()).read_bytes()[:100_000])
    recording = failed_reply(worker, model=str(cut))
    assert explain(worker, recording).verdict == "model_file"
    shutil.copyfile(tiny(), cut)
    assert explain(worker, recording).verdict == "inconclusive"


def test_inspect_says_whether_it_fits_and_what_it_proposes_does(worker, starter):
    settings = Settings(model=str(starter))
    assert worker.call(inspection.inspect, settings)["fits"] is True
    too_long = worker.call(inspection.inspect, settings.changed(context=HUGE_CONTEXT))
    assert too_long["fits"] is False
    proposed = too_long["would_fit"][0].settings
    assert worker.call(inspection.inspect, settings.changed(proposed))["fits"] is True
    assert worker.call(inspection.inspect, settings.changed(context=2 * proposed["context"]))["fits"] is False
