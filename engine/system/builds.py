"""Which GPUs a machine has, and how to build llama.cpp for them."""

import platform
import shlex
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

FLAGS = {"CUDA": "GGML_CUDA", "Metal": "GGML_METAL", "ROCm": "GGML_HIP", "Vulkan": "GGML_VULKAN"}
_NVIDIA_NODES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux, and WSL
_VENDORS = {"0x10de": ("NVIDIA", "CUDA"), "0x1002": ("AMD", "ROCm"), "0x8086": ("Intel", "Vulkan")}


def reinstall_command(backend: str | None = None) -> str:
    """The command that rebuilds llama-cpp-python in this environment with RPC and, if given, a GPU backend."""
    flags = " ".join(f"-D{flag}=ON" for flag in ("GGML_RPC", *([FLAGS[backend]] if backend else [])))
    python = shlex.quote(sys.executable)
    if not Path(sys.executable).with_name("pip").exists() and shutil.which("uv"):  # `uv tool` installs no pip
        install = f"uv pip install --python {python} --reinstall --no-cache"
    else:
        install = f"{python} -m pip install --force-reinstall --no-cache-dir"
    return f'CMAKE_ARGS="{flags}" {install} --no-deps llama-cpp-python=={version("llama-cpp-python")}'


def gpus_present(pci: Path = Path("/sys/bus/pci/devices")) -> dict[str, str]:
    """The makers of this machine's GPUs, each with the backend that suits it."""
    found = {}
    if sys.platform == "darwin" and platform.machine() == "arm64":
        found["Apple"] = "Metal"
    if shutil.which("nvidia-smi") and (sys.platform == "win32" or any(map(Path.exists, _NVIDIA_NODES))):
        found["NVIDIA"] = "CUDA"
    for device in pci.glob("*"):
        if (device / "class").read_text().startswith("0x03"):  # a display controller
            found.update(filter(None, [_VENDORS.get((device / "vendor").read_text().strip())]))
    return found


def advice(backends: list[str], kinds: list[str]) -> list[str]:
    """What to do about a GPU or an RPC backend that a build with these backends and kinds of device cannot use."""
    lines = []
    for maker, backend in gpus_present().items() if not any("gpu" in kind for kind in kinds) else ():
        if {"Metal": "MTL"}.get(backend, backend) in backends:
            lines.append(f"This build has {backend}, but it found no {maker} device: check the driver.")
        else:
            command = reinstall_command(backend)
            lines.append(f"This build cannot use the {maker} GPU. To build with {backend}:\n{command}")
    if "RPC" not in backends and not lines:
        lines.append(f"This build has no RPC backend. To get one:\n{reinstall_command()}")
    return lines
