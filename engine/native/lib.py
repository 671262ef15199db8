"""llama.cpp's library. Importing this module takes over its log and initialises its backends."""

import ctypes
import os
from functools import cache
from itertools import takewhile
from typing import Any

import llama_cpp

from tokenglass.engine.native import ggml
from tokenglass.engine.native.ggml import POINTER
from tokenglass.engine.native.log import log_callback

llama: Any = llama_cpp.llama_cpp

_USE_AMX = "TOKENGLASS_AMX"  # an environment variable
_AMX_BUFFER_TYPE = b"AMX"


@cache
def type_id(name: str) -> int | None:
    """ggml's number for a tensor type such as "q8_0", or None if it has no such type."""
    for number in range(llama.GGML_TYPE_COUNT):
        known_name = ggml.type_name(number) or b""
        if known_name.decode().lower() == name.lower():
            return number
    return None


def build() -> str:
    """One line with the library's version and the features that it was compiled with."""
    features = llama.llama_print_system_info().decode().strip(" |")
    if _amx_withdrawn:
        features += f" | AMX unused (see {_USE_AMX})"
    return f"llama-cpp-python {llama_cpp.__version__}, {features}"


def _extra_buffer_types(cpu: int) -> Any:
    """ggml's own null-terminated array of the buffer types into which the CPU repacks weights."""
    registry = ggml.backend_dev_backend_reg(cpu)
    address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    get_extra_buffer_types = ctypes.CFUNCTYPE(ctypes.POINTER(POINTER), POINTER)(address)
    return get_extra_buffer_types(cpu)


def _withdraw_amx() -> bool:
    """Take AMX off the CPU's list of buffer types, and say whether it was there. Other kinds of repacking stay.

    GCC 12 drops the stores that fill llama.cpp's tile configuration, and every quantised model then crashes. Nothing
    in a build says whether its compiler did.
    """
    cpu = ggml.backend_dev_by_type(ggml.DEVICE_CPU)
    if not cpu:
        return False
    array = _extra_buffer_types(cpu)
    offered = list(takewhile(bool, array))
    kept = [buffer_type for buffer_type in offered if ggml.backend_buft_name(buffer_type) != _AMX_BUFFER_TYPE]
    for index, buffer_type in enumerate(kept):
        array[index] = buffer_type
    array[len(kept)] = None
    return kept != offered


_log_set = ggml.bind("llama_log_set", None, POINTER, POINTER)
_log_set(log_callback, None)
llama.llama_backend_init()
_amx_withdrawn = False
if os.environ.get(_USE_AMX) != "1":
    _amx_withdrawn = _withdraw_amx()
