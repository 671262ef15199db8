"""Loading llama-cpp-python, and finding a function in its libraries. Importing this may raise NoRuntime."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenglass.engine.errors import NoRuntime
from tokenglass.engine.system.builds import why_it_does_not_load

_WINDOWS_DEPENDENCIES = ("ggml.dll", "ggml-base.dll", "ggml-cpu.dll")


def _folder() -> Path:
    """Where llama-cpp-python looks for its libraries."""
    package = find_spec("llama_cpp")
    if not package or not package.origin:
        raise NoRuntime(why_it_does_not_load([], "llama-cpp-python is not installed"))
    return Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))


FOLDER = _folder()
try:
    import llama_cpp
except (OSError, RuntimeError, AttributeError) as error:  # the last is a function that the library lacks
    names = [file.name for file in FOLDER.glob("*")]
    raise NoRuntime(why_it_does_not_load(names, str(error.__context__ or error))) from None

VERSION: str = llama_cpp.__version__
llama: Any = llama_cpp.llama_cpp


def _handles() -> list[ctypes.CDLL]:
    """Elsewhere, libllama's handle also finds what it links, and ggml loaded by its path would be a second copy."""
    if sys.platform != "win32":
        return [llama._lib]
    files = [file for name in _WINDOWS_DEPENDENCIES for file in FOLDER.glob(f"*{name}")]
    return [llama._lib, *(ctypes.CDLL(str(file)) for file in files)]


_HANDLES = _handles()


def exporter(name: str) -> ctypes.CDLL | None:
    """The library that has a function of this name."""
    return next((handle for handle in _HANDLES if hasattr(handle, name)), None)
