"""numpy arrays over memory that llama.cpp owns."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@lru_cache(maxsize=64)
def floats_at(address: int, count: int) -> Floats:
    """A view of `count` floats. It is valid only for as long as llama.cpp keeps them there."""
    memory: Any = (ctypes.c_float * count).from_address(address)
    return np.frombuffer(memory, np.float32)


def copy_rows(pointer: Any, count: int, width: int) -> Floats:
    """A copy of the `count` rows of `width` floats behind a ctypes pointer."""
    view = floats_at(ctypes.addressof(pointer.contents), count * width)
    return view.reshape(count, -1).copy()
