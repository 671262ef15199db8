"""Whether this build may use the AMX units of recent Xeons.

GCC 12 drops the stores that fill llama.cpp's tile configuration, and every quantised model then crashes. Nothing in a
build says whether its compiler did. So AMX is tried once in a child process, and the result is kept for that build.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile
from typing import Any

from tokenglass.configs import paths
from tokenglass.configs.files import replace_file
from tokenglass.engine.native import ggml, library
from tokenglass.engine.native.ggml import POINTER
from tokenglass.engine.system import children
from tokenglass.engine.system.machine import cpu_name

VARIABLE = "TOKENGLASS_AMX"  # 1 uses it without a trial, and 0 never does
BUFFER_TYPE = "AMX"
WRONG_RESULT = 10  # the trial's exit status
_TRIAL = [sys.executable, "-P", "-m", "tokenglass.engine.native.buffer_trial"]
_TRIAL_SECONDS = 30
_SOUND = b"sound"
_UNSOUND = b"unsound"


def extra_buffer_types() -> dict[str, int]:
    """By name, the buffer types into which the CPU repacks weights."""
    array = _buffer_type_array()
    return {ggml.backend_buft_name(pointer).decode(): pointer for pointer in takewhile(bool, array)}


def withdraw_unless_sound() -> bool:
    """Take AMX off the CPU's list of buffer types if it is there and may not be used, and say whether it was."""
    offered = extra_buffer_types()
    if BUFFER_TYPE not in offered or _may_be_used():
        return False
    del offered[BUFFER_TYPE]
    array = _buffer_type_array()
    for index, pointer in enumerate([*offered.values(), None]):
        array[index] = pointer
    return True


def _buffer_type_array() -> Any:
    """ggml's own null-terminated array."""
    cpu = ggml.backend_dev_by_type(ggml.DEVICE_CPU)
    if not cpu:
        return []
    address = ggml.backend_reg_get_proc_address(ggml.backend_dev_backend_reg(cpu), b"ggml_backend_dev_get_extra_bufts")
    return ctypes.CFUNCTYPE(ctypes.POINTER(POINTER), POINTER)(address)(cpu)


def _may_be_used() -> bool:
    if os.environ.get(VARIABLE) in ("0", "1"):
        return os.environ[VARIABLE] == "1"
    kept = paths.checks_dir() / f"amx-{_build_key()}"
    with suppress(OSError):
        return kept.read_bytes() == _SOUND
    result = _run_trial()
    if result:
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            replace_file(kept, result)
    return result == _SOUND


def _run_trial() -> bytes | None:
    """None if nothing was learnt, as when the child was killed."""
    try:
        child = subprocess.run(
            [*_TRIAL, BUFFER_TYPE],
            env=os.environ | {VARIABLE: "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if child.returncode == 0:
        return _SOUND
    return _UNSOUND if child.returncode == WRONG_RESULT or children.crashed(child.returncode) else None


def _build_key() -> str:
    """It changes with the CPU, and whenever the library is built again."""
    files = sorted(library.FOLDER.glob("*ggml-cpu*"))
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr((cpu_name(), stamps)).encode()).hexdigest()[:16]
