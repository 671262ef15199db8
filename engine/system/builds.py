"""Which GPUs a machine has, and how to build llama.cpp for them."""

import platform
import shlex
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

_CMAKE_OPTIONS = {"CUDA": "GGML_CUDA", "Metal": "GGML_METAL", "ROCm": "GGML_HIP", "Vulkan": "GGML_VULKAN"}
_REGISTERED_NAMES = {"Metal": "MTL"}  # llama.cpp lists the other backends by their usual names
_NVIDIA_NODES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux, and WSL
_PCI_DISPLAY_CONTROLLER = "0x03"  # the start of such a device's class
# By PCI vendor id: the maker, and the backend that suits its GPUs.
_PCI_VENDORS = {"0x10de": ("NVIDIA", "CUDA"), "0x1002": ("AMD", "ROCm"), "0x8086": ("Intel", "Vulkan")}


def reinstall_command(backend: str | None = None) -> str:
    """The command that rebuilds llama-cpp-python in this environment with RPC and, if given, a GPU backend."""
    cmake_args = "-DGGML_RPC=ON"
    if backend:
        cmake_args += f" -D{_CMAKE_OPTIONS[backend]}=ON"
    python = shlex.quote(sys.executable)
    has_pip = Path(sys.executable).with_name("pip").exists()
    if not has_pip and shutil.which("uv"):  # `uv tool` installs no pip
        install = f"uv pip install --python {python} --reinstall --no-cache"
    else:
        install = f"{python} -m pip install --force-reinstall --no-cache-dir"
    return f'CMAKE_ARGS="{cmake_args}" {install} --no-deps llama-cpp-python=={version("llama-cpp-python")}'


def gpus_present(pci: Path = Path("/sys/bus/pci/devices")) -> dict[str, str]:
    """The makers of this machine's GPUs, each with the backend that suits it."""
    backend_by_maker = {}
    if sys.platform == "darwin" and platform.machine() == "arm64":
        backend_by_maker["Apple"] = "Metal"
    if _has_nvidia_driver():
        backend_by_maker["NVIDIA"] = "CUDA"
    for device in pci.glob("*"):
        if not (device / "class").read_text().startswith(_PCI_DISPLAY_CONTROLLER):
            continue
        vendor = (device / "vendor").read_text().strip()
        if vendor in _PCI_VENDORS:
            maker, backend = _PCI_VENDORS[vendor]
            backend_by_maker[maker] = backend
    return backend_by_maker


def _has_nvidia_driver() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return sys.platform == "win32" or any(node.exists() for node in _NVIDIA_NODES)


def advice(backends: list[str], kinds: list[str]) -> list[str]:
    """What to do about a GPU or an RPC backend that a build with these backends and kinds of device cannot use."""
    lines = []
    uses_a_gpu = any("gpu" in kind for kind in kinds)
    if not uses_a_gpu:
        lines = [_unused_gpu_advice(maker, backend, backends) for maker, backend in gpus_present().items()]
    if "RPC" not in backends and not lines:
        lines.append(f"This build has no RPC backend. To get one:\n{reinstall_command()}")
    return lines


def _unused_gpu_advice(maker: str, backend: str, built_backends: list[str]) -> str:
    if _REGISTERED_NAMES.get(backend, backend) in built_backends:
        return f"This build has {backend}, but it found no {maker} device: check the driver."
    return f"This build cannot use the {maker} GPU. To build with {backend}:\n{reinstall_command(backend)}"
