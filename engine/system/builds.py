"""What to do about a build of llama.cpp that does not suit this machine."""

import json
import shutil
import sys
from contextlib import suppress
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from tokenglass.configs import shell
from tokenglass.engine.system.gpus import BUILD_RECORD, CMAKE_OPTIONS, gpus_present

_REGISTERED_NAMES = {"Metal": "MTL"}  # llama.cpp lists the other backends by their usual names
# By the name of a backend's library: the backend, and what it cannot be loaded without.
_RUNTIMES = {
    "ggml-cuda": ("CUDA", "NVIDIA's driver and the CUDA libraries that it was compiled against"),
    "ggml-hip": ("ROCm", "the ROCm libraries that it was compiled against"),
    "ggml-vulkan": ("Vulkan", "a Vulkan driver"),
}


def reinstall_command(backend: str | None = None) -> str:
    """The command that rebuilds llama-cpp-python in this environment with RPC and, if given, a GPU backend."""
    if not find_spec("pip") and shutil.which("uv"):  # `uv tool` installs no pip
        words = ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]
    else:
        words = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]
    options = ["GGML_RPC", CMAKE_OPTIONS[backend]] if backend else ["GGML_RPC"]
    for option in options:
        words += ["--config-settings", f"cmake.define.{option}=ON"]
    pinned = next(line for line in requires("tokenglass") or () if line.startswith("llama-cpp-python"))
    return shell.join([*words, "--no-deps", pinned])


def why_it_does_not_load(library_names: list[str], reason: str) -> str:
    """The message for a build, with these files, that the system refuses for this reason."""
    for library, (backend, runtime) in _RUNTIMES.items():
        if any(library in name for name in library_names):
            return (
                f"no local model can run: llama.cpp was built for {backend}, and needs {runtime} ({reason}). "
                f"Install what is missing, or build for the CPU: {reinstall_command()}"
            )
    return f"no local model can run: llama.cpp does not load ({reason}). Install it again: {reinstall_command()}"


def advice(backends: list[str], kinds: list[str]) -> list[str]:
    """What to do about a GPU or an RPC backend that a build with these backends and kinds of device cannot use."""
    lines = []
    uses_a_gpu = any("gpu" in kind for kind in kinds)
    if not uses_a_gpu:
        unused = [_unused_gpu_advice(maker, backend, backends) for maker, backend in gpus_present().items()]
        lines = _failed_builds() or unused
    if "RPC" not in backends and not lines:
        lines.append(f"This build has no RPC backend. To get one:\n{reinstall_command()}")
    return lines


def _failed_builds() -> list[str]:
    """What scripts/install said of each build that failed. The chat's screen has covered it since."""
    with suppress(OSError, ValueError, KeyError):
        return list(json.loads(Path(sys.prefix, BUILD_RECORD).read_bytes())["failures"].values())
    return []


def _unused_gpu_advice(maker: str, backend: str, built_backends: list[str]) -> str:
    for built in (backend, "Vulkan"):
        if _REGISTERED_NAMES.get(built, built) in built_backends:
            return f"This build has {built}, but it found no {maker} device: check the driver."
    return f"This build cannot use the {maker} GPU. To build with {backend}:\n{reinstall_command(backend)}"
