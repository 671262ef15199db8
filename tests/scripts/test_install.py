"""scripts/install: what it chooses on each kind of machine, and what real pip then leaves installed."""

import io
import sys
import tarfile
from pathlib import Path

import pytest

from support import posix_only
from tokenglass.engine.system import builds

sys.path.append(str(Path(__file__).parents[2] / "scripts" / "install"))
import choice
import environment
import wheels

pytestmark = posix_only("programs that are shell scripts")

VERSION = wheels.requirement().partition("==")[2]
# Stands in for llama-cpp-python's build: it makes the libraries that CMAKE_ARGS asks for, or fails as BREAK says.
BUILD_BACKEND = f"""
import os, sys, zipfile
INFO = "llama_cpp_python-{VERSION}.dist-info"
METADATA = "Metadata-Version: 2.1\\nName: llama_cpp_python\\nVersion: {VERSION}\\n"

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{{folder}}/{{INFO}}")
    with open(f"{{folder}}/{{INFO}}/METADATA", "w") as file:
        file.write(METADATA)
    return INFO

def build_wheel(folder, config_settings=None, metadata_directory=None):
    backend = "cuda" if "-DGGML_CUDA=ON" in os.environ["CMAKE_ARGS"] else "cpu"
    with open(os.environ["COMPILED"], "a") as file:
        print(backend, file=file)
    fault = os.environ.get("BREAK") if backend == "cuda" else None
    if fault == "compile":
        sys.exit("ggml-cuda.cu:102:10: fatal error: nvml.h: No such file or directory")
    name = "llama_cpp_python-{VERSION}-py3-none-any.whl"
    with zipfile.ZipFile(f"{{folder}}/{{name}}", "w") as wheel:
        wheel.writestr("llama_cpp/mtmd_cpp.py", "raise OSError('libcudart.so.13 is missing')" if fault else "")
        wheel.writestr("llama_cpp/lib/libmtmd.so", "")
        wheel.writestr(f"llama_cpp/lib/libggml-{{backend}}.so", "")
        wheel.writestr(f"{{INFO}}/METADATA", METADATA)
        wheel.writestr(f"{{INFO}}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{{INFO}}/RECORD", "")
    return name
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the machine GPUs by these makers, and these programs with what each prints, and no others."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for name in ("CMAKE_ARGS", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)
    for name in ("CUDA_PATH", "ROCM_PATH", "VULKAN_SDK"):
        monkeypatch.setenv(name, str(tmp_path / "nowhere"))

    def equip(*makers, **programs):
        monkeypatch.setattr(choice.gpus, "gpus_present", lambda: dict.fromkeys(makers))
        monkeypatch.setattr(choice.gpus, "has_nvidia_driver", lambda: "nvidia_smi" in programs)
        monkeypatch.setattr(choice, "_AMD_COMPUTE_NODE", folder if "AMD" in makers else folder / "absent")
        for name, output in programs.items():
            program = folder / name.replace("_", "-")
            program.write_text(f"#!/bin/sh\nprintf '{output}'\n")
            program.chmod(0o755)

    return equip


@pytest.mark.parametrize(
    ("makers", "programs", "chosen", "lacking"),
    [
        ([], ["nvcc", "glslc", "hipconfig"], [], []),
        (["NVIDIA"], ["nvidia_smi", "nvcc", "glslc"], ["CUDA", "Vulkan"], []),
        (["Intel", "NVIDIA"], ["nvidia_smi", "nvcc"], ["CUDA"], []),
        (["NVIDIA"], ["nvidia_smi", "glslc"], ["Vulkan"], ["CUDA"]),
        (["NVIDIA"], ["nvcc"], [], ["CUDA", "Vulkan"]),
        (["AMD"], ["hipconfig", "nvcc"], ["ROCm"], []),
        (["AMD"], [], [], ["ROCm", "Vulkan"]),
        (["Intel"], ["glslc"], ["Vulkan"], []),
    ],
)
def test_a_backend_is_chosen_when_its_device_and_its_toolchain_are_there(machine, makers, programs, chosen, lacking):
    machine(*makers, **dict.fromkeys(programs, "1"))
    made = choice.choose("auto")
    assert ([build.name for build in made.builds], made.lacking) == (chosen, lacking)


def test_cuda_is_compiled_only_for_the_gpus_that_are_there(machine):
    machine("NVIDIA", nvidia_smi="8.6\\n12.0\\n8.6\\n", nvcc="13.0")
    assert choice.choose("auto").builds[0].flags == ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=120-real;86-real"]
    machine("NVIDIA", nvidia_smi='Field "compute_cap" is not a valid field to query.')
    assert choice.choose("auto").builds[0].flags == ["-DGGML_CUDA=ON"]


def test_a_cuda_build_remembers_where_its_toolkits_libraries_are(machine, tmp_path):
    machine("NVIDIA", nvidia_smi="8.6", nvcc="13.0")
    assert "LDFLAGS" not in choice.choose("auto").builds[0].environment
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64" / "libcublas.so").touch()
    assert choice.choose("auto").builds[0].environment["LDFLAGS"] == f"-Wl,-rpath,{tmp_path}/lib64"


def test_the_users_own_flags_hold(machine, monkeypatch):
    machine("NVIDIA", nvidia_smi="8.6", nvcc="13.0")
    assert [build.flags for build in choice.choose("-DGGML_HIP=ON -DA='b c'").builds] == [["-DGGML_HIP=ON", "-DA=b c"]]
    assert choice.choose("cpu").builds == []
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_SYCL=ON")
    assert wheels.cmake_flags(choice.choose("auto").builds[0]) == ["-DGGML_RPC=ON", "-DGGML_SYCL=ON"]


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (
            "  [3/9] g++ -Werror=x -c fatal.cpp\n  FAILED: a.o\n  a.cu:1: error: no such type\nerror: pip",
            "a.cu:1: error: no such type",
        ),
        ("  CMake Error at x.txt:9 (message):\n    CUDA Toolkit not found\n\n  error: pip", "CUDA Toolkit not found"),
        (
            "  nvcc fatal   : Unsupported gpu architecture 'compute_61'\n",
            "nvcc fatal : Unsupported gpu architecture 'compute_61'",
        ),
    ],
)
def test_the_reason_is_the_first_error(output, reason):
    assert wheels.first_error(output) == reason


@pytest.fixture
def install(machine, tmp_path, monkeypatch, capfd):
    """Runs the installer's step for llama.cpp. Gives what it said, what it compiled, and the backend that is there."""
    with tarfile.open(tmp_path / f"llama_cpp_python-{VERSION}.tar.gz", "w:gz") as archive:
        for name, text in {"backend.py": BUILD_BACKEND, "pyproject.toml": PYPROJECT}.items():
            member = tarfile.TarInfo(f"llama_cpp_python-{VERSION}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    compiled = tmp_path / "compiled"
    variables = {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": tmp_path,
        "PIP_CACHE_DIR": tmp_path / "cache",
        "COMPILED": compiled,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("PIP_NO_CACHE_DIR", raising=False)

    def run(asked=None, **options):
        compiled.write_text("")
        environment.Environment(tmp_path / "venv").install_llama_cpp(asked, **options)
        (library,) = (tmp_path / "venv").glob("lib/*/site-packages/llama_cpp/lib/libggml-*")
        return capfd.readouterr().err, compiled.read_text().split(), library.stem.removeprefix("libggml-")

    return run


@pytest.mark.slow
def test_a_missing_toolchain_is_named_first_and_used_once_it_is_there(machine, install):
    machine("NVIDIA", nvidia_smi="8.6")
    said, compiled, installed = install()
    assert said.index("For CUDA: NVIDIA's driver and the whole CUDA Toolkit") < said.index("Compiling")
    assert (compiled, installed) == (["cpu"], "cpu")
    assert install() == ("", [], "cpu")

    machine("NVIDIA", nvidia_smi="8.6", nvcc="13.0")
    said, compiled, installed = install()
    assert ("for the NVIDIA GPU, with CUDA" in said, compiled, installed) == (True, ["cuda"], "cuda")
    assert install("cuda") == ("", [], "cuda")
    assert install("cpu")[1:] == ([], "cpu")  # from the cache
    assert install() == ("", [], "cpu")  # the choice is remembered


@pytest.mark.slow
def test_a_gpu_build_that_fails_leaves_one_that_works_and_the_reason(machine, install, monkeypatch, tmp_path):
    machine("NVIDIA", nvidia_smi="8.6", nvcc="13.0")
    monkeypatch.setenv("BREAK", "compile")
    said, compiled, installed = install()
    assert ("nvml.h: No such file" in said, compiled, installed) == (True, ["cuda", "cpu"], "cpu")
    assert install() == ("", [], "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(tmp_path / "venv"))
        (advice,) = builds.advice(["CPU", "RPC"], ["cpu"])
    assert "nvml.h: No such file" in advice
    assert advice.endswith("python scripts/install --backend cuda")

    monkeypatch.setenv("BREAK", "load")
    said, compiled, installed = install("cuda")
    assert ("libcudart.so.13 is missing" in said, compiled, installed) == (True, ["cuda"], "cpu")
