"""Choosing the backend to compile llama.cpp for, from this machine's GPUs and toolchains."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "engine" / "system"))  # Tokenglass is not installed yet
import gpus

AUTO = "auto"
BUILD_RECORD = gpus.BUILD_RECORD
NAMES = (AUTO, "cpu", "cuda", "rocm", "vulkan")
GPU_LIBRARY = re.compile(r"ggml-(cuda|hip|vulkan|metal|sycl|musa|opencl)")

_GPU_FLAG = re.compile(r"-DGGML_(CUDA|HIP|VULKAN|SYCL|MUSA|OPENCL)\b", re.IGNORECASE)
_AMD_COMPUTE_NODE = Path("/dev/kfd")
_USUAL_FOLDERS = {"CUDA_PATH": "/usr/local/cuda", "ROCM_PATH": "/opt/rocm", "VULKAN_SDK": "/usr"}
_ANSWER_SECONDS = 30

# The backends for each maker's GPUs, best first. With several makers, the first here is the likeliest to be fastest.
_BACKENDS = {"NVIDIA": ("CUDA", "Vulkan"), "AMD": ("ROCm", "Vulkan"), "Intel": ("Vulkan",)}
NEEDS = {
    "CUDA": "NVIDIA's driver and the whole CUDA Toolkit (https://developer.nvidia.com/cuda-downloads)",
    "ROCm": "ROCm with hipBLAS and rocBLAS (https://rocm.docs.amd.com)",
    "Vulkan": "the Vulkan SDK (https://vulkan.lunarg.com; on Ubuntu: apt install glslc libvulkan-dev spirv-headers)",
}


@dataclass
class Build:
    """One way to compile llama.cpp."""

    name: str  # to follow "for"
    flags: list[str] = field(default_factory=list)  # CMake's
    environment: dict[str, str] = field(default_factory=dict)
    toolchain: str = ""  # its version: a wheel from another may not load


@dataclass
class Choice:
    builds: list[Build]  # to try in order. Where it is empty or all fail, the CPU is left.
    maker: str | None = None  # of the GPU that they are for, if it was looked for
    lacking: list[str] = field(default_factory=list)  # better backends, whose toolchains are not installed


def plain_build() -> Build:
    return Build("Metal" if sys.platform == "darwin" else "the CPU")  # llama-cpp-python turns Metal on by itself


def choose(asked: str) -> Choice:
    """What to compile. `asked` is one of NAMES, or else CMake's flags."""
    if asked == "cpu":
        return Choice([])
    if asked not in NAMES:
        return Choice([Build(asked, shlex.split(asked))])
    if asked != AUTO:
        backend = next(backend for backend in NEEDS if backend.lower() == asked)
        build = _BUILDERS[backend]()
        return Choice([build]) if build else Choice([], lacking=[backend])
    if _GPU_FLAG.search(os.environ.get("CMAKE_ARGS", "")):
        return Choice([Build("what CMAKE_ARGS says")])
    return _for_this_machine()


def _for_this_machine() -> Choice:
    present = {*gpus.gpus_present(), *_windows_makers()}
    choices = [_for_maker(maker) for maker in _BACKENDS if maker in present]
    # A second maker's GPU is mostly the processor's own, and no stand-in for the first's.
    return choices[0] if choices else Choice([])


def _for_maker(maker: str) -> Choice:
    choice = Choice([], maker)
    for backend in _BACKENDS[maker]:
        if backend == "ROCm" and not _AMD_COMPUTE_NODE.exists():  # as on Windows
            continue
        has_driver = backend != "CUDA" or gpus.has_nvidia_driver()
        build = _BUILDERS[backend]() if has_driver else None
        if build:
            choice.builds.append(build)
        elif not choice.builds:
            choice.lacking.append(backend)
    return choice


def _windows_makers() -> list[str]:
    if sys.platform != "win32":
        return []
    devices = _output("powershell", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).PNPDeviceID")
    vendors = [f"0x{number.lower()}" for number in re.findall(r"VEN_(\w{4})", devices)]
    return [gpus.PCI_VENDORS[vendor][0] for vendor in vendors if vendor in gpus.PCI_VENDORS]


def _cuda() -> Build | None:
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) or _find("nvcc", "CUDA_PATH")
    if not nvcc:
        return None
    flags = [_turn_on("CUDA")]
    answer = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    capabilities = sorted(set(re.findall(r"^(\d+)\.(\d)\s*$", answer, re.MULTILINE)))
    if capabilities:  # each architecture takes as long again
        architectures = ";".join(f"{major}{minor}-real" for major, minor in capabilities)
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")
    return Build("CUDA", flags, {"CUDACXX": nvcc} | _finding_libraries_of(nvcc), _output(nvcc, "--version"))


def _finding_libraries_of(nvcc: str) -> dict[str, str]:
    """A toolkit's libraries are often not where the system looks, so the build is told to remember their folder."""
    toolkit = Path(nvcc).resolve().parents[1]
    folders = [library.parent for library in toolkit.glob("lib*/libcublas.so")]
    return {"LDFLAGS": shlex.quote(f"-Wl,-rpath,{folders[0]}")} if folders else {}


def _rocm() -> Build | None:
    """CMake compiles for the GPUs that are present unless it is told otherwise."""
    hipconfig = _find("hipconfig", "ROCM_PATH")
    if not hipconfig:
        return None
    environment = {"HIPCXX": f"{_output(hipconfig, '-l')}/clang", "HIP_PATH": _output(hipconfig, "-R")}
    architectures = _output(str(Path(hipconfig).with_name("rocm_agent_enumerator")))
    return Build("ROCm", [_turn_on("ROCm")], environment, f"{_output(hipconfig, '--version')} for {architectures}")


def _vulkan() -> Build | None:
    glslc = _find("glslc", "VULKAN_SDK")
    return Build("Vulkan", [_turn_on("Vulkan")], toolchain=_output(glslc, "--version")) if glslc else None


_BUILDERS = {"CUDA": _cuda, "ROCm": _rocm, "Vulkan": _vulkan}


def _turn_on(backend: str) -> str:
    return f"-D{gpus.CMAKE_OPTIONS[backend]}=ON"


def _find(program: str, variable: str) -> str | None:
    """A toolchain's program: on the PATH, or where this variable says, or where its installer puts it."""
    folder = Path(os.environ.get(variable, _USUAL_FOLDERS[variable]))
    return shutil.which(program) or shutil.which(program, path=folder / "bin")


def _output(*command: str) -> str:
    """What a program prints; nothing if it cannot run."""
    try:
        finished = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return finished.stdout.strip()
