"""Cancelling, crashes, and children that end with their parent."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import TOKENGLASS, Process, cli
from support.console import OWN_CONSOLE, press_ctrl_c
from tokenglass.configs import shell
from tokenglass.engine import Crashed, Engine, EngineError
from tokenglass.engine.job import JobModule
from tokenglass.engine.models.convert import steps
from tokenglass.engine.models.progress import silent
from tokenglass.engine.remote.command_line import CommandLine

HERE = Path(__file__).parent
SERVER = shell.join([sys.executable, str(HERE.parent / "support" / "flagged_server.py")]) + " --port {port}"
JOBS = JobModule("windows_jobs")


def descendants(process, word):
    """The processes under `process` that were started with this word."""
    children = psutil.Process(process.pid).children(recursive=True)
    return [child for child in children if word in " ".join(child.cmdline())]


def assert_all_end(processes):
    assert processes
    assert psutil.wait_procs(processes, timeout=20)[1] == []


@pytest.mark.parametrize(("how", "status"), [("ctrl+c", 130), ("close", 0)])
def test_a_reply_that_is_cut_off_is_kept(tiny, how, status):
    command = [TOKENGLASS, "run", "-m", tiny(), "-t", "1", "-c", "100000", "--ignore-eos", "--no-stop-loops", "hi"]
    with Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **OWN_CONSOLE) as process:
        assert process.stdout.read(1)
        workers = descendants(process, "tokenglass.engine.worker")
        if how == "close":
            process.stdout.close()
        else:
            press_ctrl_c(process)
            process.stdout.read()
        errors = process.stderr.read().decode()
    assert (process.returncode, "tokenglass:" in errors) == (status, False)
    assert_all_end(workers)
    assert cli("trace", "show", "--json").json["finish_reason"] == "cancelled"


def waiting_for_a_silent_job(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    return Process([sys.executable, HERE / "windows_jobs.py"], stdout=subprocess.PIPE, **OWN_CONSOLE)


def test_ctrl_c_is_heard_while_the_worker_says_nothing(monkeypatch):
    with waiting_for_a_silent_job(monkeypatch) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        press_ctrl_c(process)
        assert process.communicate(timeout=20)[0].strip() == b"interrupted"
    assert_all_end([worker])


def test_the_worker_ends_with_a_parent_that_is_killed(monkeypatch):
    with waiting_for_a_silent_job(monkeypatch) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        worker.parent().kill()
        assert_all_end([worker])


def test_a_crash_is_told_from_a_kill(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    with Engine() as engine:
        assert engine.call(JOBS.pid) == engine.pid  # and not that of the virtual environment's launcher
        for job, kind, said in [
            (JOBS.read_null, Crashed, "access violation"),
            (JOBS.abort, Crashed, "abort"),
            (JOBS.be_killed, EngineError, "from outside"),
        ]:
            with pytest.raises(EngineError, match=said) as caught:
                engine.call(job)
            assert caught.type is kind


def test_a_step_of_a_conversion_can_load_numpy(tmp_path):
    script = tmp_path / "step.py"
    script.write_text("import sys, numpy; numpy.save(sys.argv[1], 1)")
    steps.run("Trying", silent, "script", script, tmp_path / "done.npy")
    assert (tmp_path / "done.npy").exists()


def test_a_launched_server_is_restarted_without_its_flag_or_variable(monkeypatch):
    monkeypatch.setenv("GGML_ODD", "1")
    command = CommandLine('C:\\llama\\llama-server.exe -m "C:\\My Models\\m.gguf" --lora D:\\a.gguf --port {port}')
    assert (command.value("-m"), command.value("--lora")) == ("C:\\My Models\\m.gguf", "D:\\a.gguf")
    variable = command.options[-1]
    line = CommandLine("set GGML_ODD & rem {port}").without([variable])
    assert b"GGML_ODD=1" not in subprocess.run(line, shell=True, capture_output=True).stdout
    assert b"GGML_ODD=1" in subprocess.run("set GGML_ODD", shell=True, capture_output=True).stdout

    result = cli("why", "--json", "--launch", f"{SERVER} -ub nonsense")
    assert (result.returncode, result.json["cause"]) == (125, "flag")
    assert "starts without -ub nonsense" in result.json["summary"]


def test_a_launched_server_ends_with_a_parent_that_is_killed():
    program = f"""
from tokenglass.engine.remote.launch import LaunchedServer
import os, time
with LaunchedServer({SERVER!r}, 60):
    print(os.getpid(), flush=True)
    time.sleep(600)
"""
    with Process([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        parent = psutil.Process(int(process.stdout.readline()))
        servers = descendants(parent, "flagged_server")
        parent.kill()
        assert_all_end(servers)
