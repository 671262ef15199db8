"""Builds of llama.cpp that are not like ours: one whose driver is missing, and one that loads its backends late."""

import os
import shutil
import subprocess
import sys

import pytest

from support import cli
from support.rpc import free_port
from support.server import serve, stream
from support.tiny import CHATML
from tokenglass.engine.native import library

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it links Linux libraries")

LATE_CPU_BACKEND = """
void *ggml_backend_cpu_reg(void);
int ggml_backend_score(void) { return 1; }
void *ggml_backend_init(void) { return ggml_backend_cpu_reg(); }
"""
# Leaves the registry as empty as a build with GGML_BACKEND_DL starts.
UNLOAD_BACKENDS = """
import ctypes, sys
if "tokenglass.engine.worker" in sys.orig_argv:
    from llama_cpp.llama_cpp import _lib
    _lib.ggml_backend_reg_get.restype = ctypes.c_void_p
    while _lib.ggml_backend_reg_count():
        _lib.ggml_backend_unload(ctypes.c_void_p(_lib.ggml_backend_reg_get(ctypes.c_size_t(0))))
"""


def link(output, source="", needing=None):
    needs = ["-x", "none", "-Wl,--no-as-needed", needing] if needing else []
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", *needs, "-o", output, f"-Wl,-soname,{output.name}"]
    subprocess.run([*command, "-Wl,-rpath,$ORIGIN"], input=source, text=True, check=True)
    return output


@pytest.fixture
def no_driver(tmp_path, monkeypatch):
    """The libraries of a CUDA build, as they depend on each other, without the last."""
    driver = link(tmp_path / "libcuda.so.999")
    link(tmp_path / "libllama.so", needing=link(tmp_path / "libggml-cuda.so", needing=driver))
    driver.unlink()
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))


@pytest.mark.parametrize("command", ["run -m {} hi", "doctor -m {}", "inspect -m {}", "devices", "embed -m {} {}"])
def test_a_missing_driver_is_named(no_driver, tiny, command):
    result = cli(*command.format(tiny(), __file__).split())
    assert result.returncode == 3
    assert "built for CUDA, and needs NVIDIA's driver" in result.stderr
    assert "libcuda.so.999" in result.stderr
    assert "fail" not in result.stdout


def test_a_server_can_be_used_and_examined_without_the_driver(no_driver, tiny):
    def respond(path, body):
        if path == "/props":
            return {"chat_template": CHATML + "{{ enable_thinking }}", "model_path": tiny()}
        return (
            stream(*[" again"] * 90) if "chat/completions" in path else {"data": [{"id": "m", "owned_by": "llamacpp"}]}
        )

    with serve(respond) as server:
        assert cli("run", "--url", server.url, "--thinking", "off", "hi").stdout.startswith(" again")
        assert server.requests[-1][1]["chat_template_kwargs"] == {"enable_thinking": False}
        why = cli("why", "--json", "-m", tiny())
        doctor = cli("doctor", "--url", server.url, "--only", "tools", "--quick", "--json")
    assert why.json["verdict"] == "inconclusive"
    assert "built for CUDA" in why.stdout
    assert doctor.returncode in (0, 1)
    assert "built for CUDA" not in doctor.stdout
    assert [cli(*command).returncode for command in (["models"], ["trace", "show"], ["conversations", "list"])] == [
        0
    ] * 3


def test_a_log_is_explained_and_its_file_is_not_blamed_without_the_driver(no_driver, tiny):
    log = f"srv load_model: loading model '{tiny()}'\nerror loading model: unknown model architecture: 'llama'\n"
    result = cli("why", "--log", "-", "--json", stdin=log)
    assert result.json["cause"] == "unsupported"
    assert "built for CUDA" in result.stdout
    assert "refuses it" not in result.stdout


@pytest.fixture
def late(tmp_path, monkeypatch):
    """The folder of a build with no RPC, and with no backend until one is loaded."""
    folder = tmp_path / "lib"
    folder.mkdir()
    for name in ("libllama.so", "libmtmd.so"):
        (folder / name).symlink_to(library.FOLDER / name)
    (tmp_path / "sitecustomize.py").write_text(UNLOAD_BACKENDS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(library.FOLDER), prepend=os.pathsep if "LD_LIBRARY_PATH" in os.environ else None
    )
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(folder))
    return folder


def test_a_late_cpu_backend_is_loaded_from_beside_the_library(late, tiny):
    link(late / "libggml-cpu-late.so", LATE_CPU_BACKEND, needing=library.FOLDER / "libggml-cpu.so")
    assert len(cli("run", "-m", tiny(), "-t", 1, "-n", 3, "--ignore-eos", "--json", "hi").json["tokens"]) == 3
    machine = cli("devices", "--json").json
    assert machine["backends"] == ["CPU"]
    assert "GGML_RPC=ON" in machine["advice"][0]
    for command in (["rpc-serve", "--port", free_port()], ["run", "-m", tiny(), "--rpc", "127.0.0.1:1", "hi"]):
        refused = cli(*command)
        assert (refused.returncode, "has no RPC backend" in refused.stderr) == (2, True)


def test_no_backend_is_loaded_from_the_current_folder(late, tiny, tmp_path):
    link(tmp_path / "libggml-cpu-late.so", LATE_CPU_BACKEND, needing=library.FOLDER / "libggml-cpu.so")
    result = cli("run", "-m", tiny(), "hi", cwd=tmp_path)
    assert (result.returncode, "has no backend for this CPU" in result.stderr) == (3, True)
