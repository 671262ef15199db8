"""llama.cpp's library, the ggml functions that its bindings leave out, and its log."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from typing import Any, Literal

import llama_cpp

from tokenglass.engine.events import Log

llama: Any = llama_cpp.llama_cpp
POINTER, SIZE, TEXT, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_int
AMX = "TOKENGLASS_AMX"

_EXTRA_BUFFERS = b"ggml_backend_dev_get_extra_bufts"
_LEVELS: dict[int, Literal["debug", "info", "warn", "error"]] = {1: "debug", 2: "info", 3: "warn", 4: "error"}
_line = Log("info", "")
listeners: list[Callable[[Log], None]] = []


@cache
def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A ggml function, through libllama's own handle: loading libggml by path gives a second device registry."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama._lib))


@cache
def type_id(name: str) -> int | None:
    """ggml's number for a tensor type such as "q8_0"."""
    names = [ggml("ggml_type_name", TEXT, INT)(number) or b"" for number in range(llama.GGML_TYPE_COUNT)]
    return next((number for number, known in enumerate(names) if known.decode().lower() == name.lower()), None)


def build() -> str:
    features = llama.llama_print_system_info().decode().strip(" |") + f" | AMX unused (see {AMX})" * _amx_withdrawn
    return f"llama-cpp-python {llama_cpp.__version__}, {features}"


def _withdraw_amx() -> bool:
    """Take AMX off the CPU's list of buffer types, which keeps the other kinds of repacking.

    GCC 12 drops the stores that fill llama.cpp's tile configuration, and every quantised model then crashes. Nothing
    in a build says whether its compiler did.
    """
    if not (cpu := ggml("ggml_backend_dev_by_type", POINTER, INT)(0)):
        return False
    registry = ggml("ggml_backend_dev_backend_reg", POINTER, POINTER)(cpu)
    lister = ggml("ggml_backend_reg_get_proc_address", POINTER, POINTER, TEXT)(registry, _EXTRA_BUFFERS)
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(POINTER), POINTER)(lister)(cpu)
    kinds = list(takewhile(bool, listed))
    kept = [kind for kind in kinds if ggml("ggml_backend_buft_name", TEXT, POINTER)(kind) != b"AMX"]
    for at, kind in enumerate([*kept, None]):
        listed[at] = kind
    return kept != kinds


def _on_log(level: int, text: bytes, _: Any) -> None:
    global _line
    *whole, rest = (_line.text + text.decode(errors="replace")).split("\n")
    _line = Log(_LEVELS.get(level, _line.level), rest)  # any other level continues the last message
    for line in filter(str.strip, whole):
        for listener in listeners:
            listener(Log(_line.level, line))


@contextmanager
def captured(quiet: bool = False) -> Iterator[list[Log]]:
    """Collect the log. Placement and buffer sizes are available nowhere else in the C API."""
    lines: list[Log] = []
    before = listeners[:]
    listeners[:] = [lines.append] if quiet else [*before, lines.append]
    try:
        yield lines
    finally:
        listeners[:] = before


def reason(lines: list[Log]) -> str:
    """The first error, which is the cause; the later ones only pass it up."""
    return next((line.text.split(": ", 1)[-1] for line in lines if line.level == "error"), "it gave no reason")


log_callback = ctypes.CFUNCTYPE(None, INT, TEXT, POINTER)(_on_log)
ggml("llama_log_set", None, POINTER, POINTER)(log_callback, None)
llama.llama_backend_init()
_amx_withdrawn = os.environ.get(AMX) != "1" and _withdraw_amx()
