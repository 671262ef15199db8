"""Tensors in safetensors files, loaded one at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokenglass.configs import InputError
from tokenglass.engine.models.checkpoint import weight_names
from tokenglass.engine.models.convert.plan import Floats

DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Stored:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def view(self) -> NDArray[Any]:
        """Its values where they lie. They are read by offset because numpy has no BF16 for safetensors to give it."""
        return np.asarray(np.memmap(self.file, DTYPES[self.dtype], "r", self.offset, (math.prod(self.shape),)))

    def floats(self, raw: NDArray[Any]) -> Floats:
        if self.dtype == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False)

    def load(self) -> Floats:
        return self.floats(self.view()).reshape(self.shape)


def stored_tensors(folder: Path) -> dict[str, Stored]:
    tensors = {}
    for path in (folder / name for name in weight_names(folder)):
        try:
            with safe_open(path, "numpy") as checked, path.open("rb") as file:
                table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in checked.offset_keys():
                    entry = table[name]
                    offset = file.tell() + entry["data_offsets"][0]
                    tensors[name] = Stored(path, offset, entry["dtype"], tuple(entry["shape"]))
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or is not a safetensors file: {error}") from None
    return tensors
