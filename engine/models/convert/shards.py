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

DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no BF16, so its bits are read as integers
_LENGTH_BYTES = 8  # a file starts with the length of its JSON table, which the data follows


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file. It is read by offset, since safetensors cannot give numpy a BF16."""

    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def view(self) -> NDArray[Any]:
        """Its raw values as a flat array, mapped from the file."""
        count = math.prod(self.shape)
        mapped = np.memmap(self.file, dtype=DTYPES[self.dtype], mode="r", offset=self.offset, shape=(count,))
        return np.asarray(mapped)

    def floats(self, raw: NDArray[Any]) -> Floats:
        """Raw values from `view` as float32."""
        if self.dtype == "BF16":  # which is the upper half of a float32
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False)

    def load(self) -> Floats:
        return self.floats(self.view()).reshape(self.shape)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors in all of a checkpoint's shards, by name."""
    tensors: dict[str, StoredTensor] = {}
    for name in weight_names(folder):
        tensors |= _shard_tensors(folder / name)
    return tensors


def _shard_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors in one file, in the order of their data. safetensors checks the file before its table is read."""
    try:
        with safe_open(path, framework="numpy") as shard:
            names = shard.offset_keys()
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or is not a safetensors file: {error}") from None

    with path.open("rb") as file:
        table_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        table = json.loads(file.read(table_bytes))
    data_start = _LENGTH_BYTES + table_bytes
    tensors = {}
    for name in names:
        entry = table[name]
        start, _ = entry["data_offsets"]
        tensors[name] = StoredTensor(path, data_start + start, entry["dtype"], tuple(entry["shape"]))
    return tensors
