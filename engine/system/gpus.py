"""Which GPUs a machine has. It imports only the standard library, because scripts/install reads it before any other."""

import platform
import shutil
import sys
from pathlib import Path

CMAKE_OPTIONS = {"CUDA": "GGML_CUDA", "Metal": "GGML_METAL", "ROCm": "GGML_HIP", "Vulkan": "GGML_VULKAN"}
# By PCI vendor id: the maker, and the backend that suits its GPUs.
PCI_VENDORS = {"0x10de": ("NVIDIA", "CUDA"), "0x1002": ("AMD", "ROCm"), "0x8086": ("Intel", "Vulkan")}
BUILD_RECORD = "llama-cpp-build.json"  # what scripts/install did, in the environment that it made

_NVIDIA_NODES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux, and WSL
_PCI_DISPLAY_CONTROLLER = "0x03"  # the start of such a device's class


def gpus_present(pci: Path = Path("/sys/bus/pci/devices")) -> dict[str, str]:
    """The makers of this machine's GPUs, each with the backend that suits it. On Windows it sees only NVIDIA's."""
    backend_by_maker = {}
    if sys.platform == "darwin" and platform.machine() == "arm64":
        backend_by_maker["Apple"] = "Metal"
    if has_nvidia_driver():
        backend_by_maker["NVIDIA"] = "CUDA"
    for device in pci.glob("*"):
        if not (device / "class").read_text().startswith(_PCI_DISPLAY_CONTROLLER):
            continue
        vendor = (device / "vendor").read_text().strip()
        if vendor in PCI_VENDORS:
            maker, backend = PCI_VENDORS[vendor]
            backend_by_maker[maker] = backend
    return backend_by_maker


def has_nvidia_driver() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return sys.platform == "win32" or any(node.exists() for node in _NVIDIA_NODES)
