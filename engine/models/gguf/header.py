"""What a GGUF file says about itself, read without touching its weights."""

import hashlib
import math
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.models.gguf.cursor import Array, Cursor, open_cursor, truncated
from tokenglass.engine.models.gguf.formats import FILE_TYPES, TENSOR_TYPES

__all__ = ["SPLIT_SUFFIX", "Array", "Header", "Tensor", "part_names", "read_header"]

SPLIT_SUFFIX = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")
MAX_KEYS = 1 << 13
MAX_TENSORS = 1 << 17
SAMPLE_BYTES = 256


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # ggml order: the row length comes first
    type: str
    file: Path
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Part:
    path: Path
    size: int
    header_bytes: int
    metadata: dict[str, Any]
    tensors: list[Tensor]


@dataclass(frozen=True)
class Header:
    path: Path  # the first part of a split file, which is the one llama.cpp wants
    files: list[Path]
    size: int
    architecture: str
    metadata: dict[str, Any] = field(repr=False)
    tensors: list[Tensor] = field(repr=False)
    parts: list[Part] = field(repr=False)

    def get(self, key: str, default: Any = None) -> Any:
        """A value under the architecture's prefix, such as "context_length"."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def name(self) -> str:
        name = self.metadata.get("general.name")
        return name if name and isinstance(name, str) else self.path.stem

    @property
    def quantisation(self) -> str:
        """The declared file type, otherwise the tensor type that holds the most weights."""
        declared = self.metadata.get("general.file_type")
        if isinstance(declared, int) and declared in FILE_TYPES:
            return FILE_TYPES[declared]
        weights: Counter[str] = Counter()
        for tensor in self.tensors:
            weights[tensor.type] += math.prod(tensor.shape)
        return weights.most_common(1)[0][0] if weights else "none"

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart wherever they are stored. It samples the weights, so it is not a checksum."""
        digest = hashlib.sha256(str(self.size).encode())
        for part in self.parts:
            with part.path.open("rb", 0) as file:  # mapped, these samples would make most of the file resident again
                digest.update(file.read(part.header_bytes))
                for tensor in part.tensors:
                    size = min(SAMPLE_BYTES, tensor.nbytes)
                    for step in range(3):
                        file.seek(tensor.offset + (tensor.nbytes - size) * step // 2)
                        digest.update(file.read(size))
        return digest.hexdigest()[:16]


def read_header(path: Path) -> Header:
    named = _read_part(path)
    parts = [named if file == path else _read_part(file) for file in _split_files(named)]
    first = parts[0]
    tensors = [tensor for part in parts for tensor in part.tensors]
    architecture = first.metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError(f"{first.path} is not a model: it has no general.architecture")
    if len(parts) > 1 and first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise InputError(f"the parts of {first.path} do not belong together; download them again")
    files, size = [part.path for part in parts], sum(part.size for part in parts)
    return Header(first.path, files, size, architecture, first.metadata, tensors, parts)


def part_names(name: str) -> list[str]:
    """Every file of the split model that `name` is part of, in order; just `name` if it is not split."""
    if not (match := SPLIT_SUFFIX.search(name)) or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{index:05}-of-{match[2]}.gguf" for index in range(1, int(match[2]) + 1)]


def _split_files(part: Part) -> list[Path]:
    count = part.metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return [part.path]
    files = [part.path.with_name(name) for name in part_names(part.path.name)]
    if len(files) != count:
        raise InputError(f"{part.path} is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    for number, file in enumerate(files, 1):
        if not file.exists():
            raise InputError(f"part {number} of {count} is missing: {file}")
    return files


def _read_part(path: Path) -> Part:
    with open_cursor(path) as cursor:
        if (start := cursor.data[:256])[:4] != b"GGUF":
            raise InputError(f"{path} is not a GGUF file{_impostor(start)}")
        cursor.skip(4)
        if (version := cursor.integer("I")) not in (2, 3):
            found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise InputError(f"{path} is {found}; only little-endian versions 2 and 3 are supported")
        tensor_count = cursor.count("Q", "tensors", MAX_TENSORS)
        key_count = cursor.count("Q", "metadata keys", MAX_KEYS)
        metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        tensors = _read_tensors(cursor, tensor_count, metadata.get("general.alignment", 32))
        return Part(path, len(cursor.data), cursor.position, metadata, tensors)


def _read_tensors(cursor: Cursor, count: int, alignment: object) -> list[Tensor]:
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")
    rows = []
    for _ in range(count):
        name = cursor.string()
        shape = cursor.numbers("Q", cursor.count("I", "dimensions in a tensor", 4))
        rows.append((name, shape, cursor.integer("I"), cursor.integer("Q")))
    base = cursor.position + -cursor.position % alignment
    size = len(cursor.data)
    starts = sorted(base + offset for *_, offset in rows)
    tensors = []
    for name, shape, kind, offset in rows:
        start = base + offset
        if math.prod(shape) >> 48 or start >> 48:
            raise cursor.damaged(f"tensor {name[:64]!r} has an impossible size or offset")
        if kind in TENSOR_TYPES:
            type_name, block, block_bytes = TENSOR_TYPES[kind]
            if (shape[0] if shape else 1) % block:
                raise cursor.damaged(f"the rows of tensor {name[:64]!r} are not whole {type_name} blocks")
            nbytes = math.prod(shape) // block * block_bytes
        else:  # a type newer than this table reaches to the next tensor
            following = bisect_right(starts, start)
            type_name, nbytes = f"TYPE_{kind}", max(1, (starts[following] if following < count else size) - start)
        tensors.append(Tensor(name, shape, type_name, cursor.path, start, nbytes))
    if (end := max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)) > size:
        raise truncated(cursor.path, f"{end:,}", size)
    return tensors


def _impostor(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        return ": it is an HTML page, saved in place of the download"
    if start[8:10] == b'{"':
        return ": it looks like safetensors; name the folder that holds it"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return ": it is in the older GGML format, which llama.cpp no longer reads"
    return ""
