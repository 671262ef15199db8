"""llama.cpp's library. Importing this module takes over its log and initialises its backends."""

import os
from functools import cache

from tokenglass.engine.errors import NoRuntime
from tokenglass.engine.native import amx, ggml, library
from tokenglass.engine.native.ggml import POINTER
from tokenglass.engine.native.library import llama
from tokenglass.engine.native.log import log_callback
from tokenglass.engine.system.builds import why_it_does_not_load

__all__ = ["build", "llama", "type_id"]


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
        features += f" | AMX unused (see {amx.VARIABLE})"
    return f"llama-cpp-python {library.VERSION}, {features}"


def _load_backends() -> None:
    """Load the backends of a build that links none. llama.cpp would look beside Python, and in the current folder."""
    if not ggml.backend_dev_by_type(ggml.DEVICE_CPU):
        ggml.backend_load_all_from_path(os.fsencode(library.FOLDER))
    if not ggml.backend_dev_by_type(ggml.DEVICE_CPU):
        raise NoRuntime(why_it_does_not_load([], f"{library.FOLDER} has no backend for this CPU"))


_log_set = ggml.bind("llama_log_set", None, POINTER, POINTER)
_log_set(log_callback, None)
_load_backends()
llama.llama_backend_init()
_amx_withdrawn = amx.withdraw_unless_sound()
