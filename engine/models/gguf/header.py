"""What a GGUF file says about itself, read without touching its weights."""

import hashlib
import math
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenglass.engine.errors import DamagedFile, Unsupported
from tokenglass.engine.models.gguf.cursor import UINT32, UINT64, Cursor, open_cursor
from tokenglass.engine.models.gguf.formats import FILE_TYPES, TENSOR_TYPES, UNKNOWN_TYPE

Kind = Literal["chat", "base", "embedder", "projector", "adapter"]

MAGIC = b"GGUF"
SPLIT_SUFFIX = re.compile(r"-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf$")

_VERSIONS = (2, 3)
_BIG_ENDIAN_VERSIONS = (2 << 24, 3 << 24)  # the same, read with their bytes reversed
_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # of the formats before GGUF
_DEFAULT_ALIGNMENT = 32
_SNIFFED_BYTES = 256  # how much of a file is searched for what it is instead
_SAMPLE_BYTES = 256  # of each sample of a tensor in the fingerprint

# A header that claims more than these is damaged.
_MAX_KEYS = 1 << 13
_MAX_TENSORS = 1 << 17
_MAX_DIMENSIONS = 4
_IMPOSSIBLE_SIZE = 1 << 48  # as a number of weights, or as an offset


@dataclass(frozen=True)
class Tensor:
    """Where a tensor's data lies, and in what shape and type."""

    name: str
    shape: tuple[int, ...]  # ggml order: the row length comes first
    type: str
    file: Path
    offset: int  # from the start of the file
    nbytes: int


class Entry(NamedTuple):
    """The bytes of a file that hold one key with its value."""

    start: int
    end: int
    value_type: int


@dataclass(frozen=True)
class Part:
    """One file of a model. Only a split model has several."""

    path: Path
    size: int
    header_bytes: int
    metadata: dict[str, Any]
    tensors: list[Tensor]
    entries: dict[str, Entry]  # by key
    alignment: int  # of each tensor's data


@dataclass(frozen=True)
class Header:
    """The metadata and the table of tensors of a whole model, over all its parts."""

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
        """The name that the file declares, otherwise the file's own."""
        name = self.metadata.get("general.name")
        return name if name and isinstance(name, str) else self.path.stem

    @property
    def quantisation(self) -> str:
        """The declared file type, otherwise the tensor type that holds the most weights."""
        declared = self.metadata.get("general.file_type")
        if isinstance(declared, int) and declared in FILE_TYPES:
            return FILE_TYPES[declared]
        weights_by_type: Counter[str] = Counter()
        for tensor in self.tensors:
            weights_by_type[tensor.type] += math.prod(tensor.shape)
        return max(weights_by_type, key=lambda name: weights_by_type[name], default="none")

    @property
    def is_projector(self) -> bool:
        return self.architecture == "clip"

    @property
    def is_adapter(self) -> bool:
        return self.metadata.get("general.type") == "adapter"

    @property
    def is_causal(self) -> bool:
        """Whether a token sees only those before it, as in a model that generates."""
        return bool(self.get("attention.causal", "bert" not in self.architecture))

    @property
    def kind(self) -> Kind:
        """What the file is for. A base model is known only by having no chat template."""
        if self.is_projector:
            return "projector"
        if self.is_adapter:
            return "adapter"
        if not self.is_causal or self.get("pooling_type"):
            return "embedder"
        return "chat" if self.metadata.get("tokenizer.chat_template") else "base"

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @cached_property
    def fingerprint(self) -> str:
        """A short hash that tells models apart wherever they are stored.

        It covers the headers and the start, middle and end of each tensor, so it is not a checksum.
        """
        digest = hashlib.sha256(str(self.size).encode())
        for part in self.parts:
            # Read from a mapping, these samples would make most of the file resident again.
            with part.path.open("rb", buffering=0) as file:
                digest.update(file.read(part.header_bytes))
                for tensor in part.tensors:
                    sample_bytes = min(_SAMPLE_BYTES, tensor.nbytes)
                    last_start = tensor.nbytes - sample_bytes
                    for start in (0, last_start // 2, last_start):
                        file.seek(tensor.offset + start)
                        digest.update(file.read(sample_bytes))
        return digest.hexdigest()[:16]


def read_header(path: Path) -> Header:
    """Read the header of a GGUF file. Any part of a split model stands for the whole."""
    named_part = _read_part(path)
    parts = [named_part if file == path else _read_part(file) for file in _files_of_model(named_part)]
    first = parts[0]
    tensors = []
    for part in parts:
        tensors += part.tensors

    architecture = first.metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise DamagedFile(f"{first.path} is not a model: it has no general.architecture")
    declared_tensors = first.metadata.get("split.tensors.count", len(tensors))
    if len(parts) > 1 and declared_tensors != len(tensors):
        raise DamagedFile(f"the parts of {first.path} do not belong together; download them again")
    return Header(
        path=first.path,
        files=[part.path for part in parts],
        size=sum(part.size for part in parts),
        architecture=architecture,
        metadata=first.metadata,
        tensors=tensors,
        parts=parts,
    )


def part_names(name: str) -> list[str]:
    """Every file of the split model that `name` is part of, in order; just `name` if it is not split."""
    suffix = SPLIT_SUFFIX.search(name)
    if not suffix:
        return [name]
    count = int(suffix["count"])
    if not 1 <= int(suffix["number"]) <= count:
        return [name]
    stem = name[: suffix.start()]
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _files_of_model(part: Part) -> list[Path]:
    """All the files of the model that has this part, in order. Each must exist."""
    count = part.metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return [part.path]
    files = [part.path.with_name(name) for name in part_names(part.path.name)]
    if len(files) != count:
        raise DamagedFile(f"{part.path} is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    for number, file in enumerate(files, start=1):
        if not file.exists():
            raise DamagedFile(f"part {number} of {count} is missing: {file}")
    return files


def _read_part(path: Path) -> Part:
    """Read the header of one file."""
    with open_cursor(path) as cursor:
        _read_magic_and_version(cursor)
        tensor_count = cursor.count(UINT64, "tensors", _MAX_TENSORS)
        key_count = cursor.count(UINT64, "metadata keys", _MAX_KEYS)
        metadata = {}
        entries = {}
        for _ in range(key_count):
            start = cursor.position
            key = cursor.string()
            value_type = cursor.integer(UINT32)
            metadata[key] = cursor.value(value_type)
            entries[key] = Entry(start, cursor.position, value_type)
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        tensors = _read_tensors(cursor, tensor_count, alignment)
        return Part(path, len(cursor.data), cursor.position, metadata, tensors, entries, alignment)


def _read_magic_and_version(cursor: Cursor) -> None:
    """Refuse a file that is not a GGUF of a version that can be read."""
    start = cursor.data[:_SNIFFED_BYTES]
    if not start.startswith(MAGIC):
        other_format = _other_format(start)
        hint = f": {other_format}" if other_format else ""
        raise DamagedFile(f"{cursor.path} is not a GGUF file{hint}")
    cursor.skip(len(MAGIC))
    version = cursor.integer(UINT32)
    if version not in _VERSIONS:
        description = "big-endian GGUF" if version in _BIG_ENDIAN_VERSIONS else f"GGUF version {version}"
        raise Unsupported(f"{cursor.path} is {description}; only little-endian versions 2 and 3 are supported")


def _other_format(start: bytes) -> str | None:
    """What a file that starts with these bytes is, if it is one that is often mistaken for a GGUF."""
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        return "it is an HTML page, saved in place of the download"
    if start[8:10] == b'{"':  # JSON, after its length in eight bytes
        return "it looks like safetensors; name the folder that holds it"
    if start.startswith(_GGML_MAGICS):
        return "it is in the older GGML format, which llama.cpp no longer reads"
    return None


class _TensorInfo(NamedTuple):
    """An entry in a header's table of tensors, as it is written."""

    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int  # from the start of the data, which follows the header


def _read_tensors(cursor: Cursor, count: int, alignment: object) -> list[Tensor]:
    """Read the table of tensors, and check that the file is long enough for their data."""
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")
    infos = [_read_tensor_info(cursor) for _ in range(count)]
    padding = -cursor.position % alignment
    data_start = cursor.position + padding
    starts = sorted(data_start + info.offset for info in infos)
    tensors = [_placed_tensor(cursor, info, data_start + info.offset, starts) for info in infos]

    data_end = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if data_end > len(cursor.data):
        raise cursor.truncated(f"{data_end:,}")
    return tensors


def _read_tensor_info(cursor: Cursor) -> _TensorInfo:
    name = cursor.string()
    dimensions = cursor.count(UINT32, "dimensions in a tensor", _MAX_DIMENSIONS)
    shape = cursor.numbers(UINT64, dimensions)
    type_number = cursor.integer(UINT32)
    offset = cursor.integer(UINT64)
    return _TensorInfo(name, shape, type_number, offset)


def _placed_tensor(cursor: Cursor, info: _TensorInfo, start: int, starts: list[int]) -> Tensor:
    """The tensor whose data begins at `start`. `starts` has those of all the file's tensors, in order."""
    weights = math.prod(info.shape)
    if weights >= _IMPOSSIBLE_SIZE or start >= _IMPOSSIBLE_SIZE:
        raise cursor.damaged(f"tensor {info.name[:64]!r} has an impossible size or offset")

    tensor_type = TENSOR_TYPES.get(info.type_number)
    if tensor_type:
        row_length = info.shape[0] if info.shape else 1
        if row_length % tensor_type.block_weights:
            raise cursor.damaged(f"the rows of tensor {info.name[:64]!r} are not whole {tensor_type.name} blocks")
        type_name = tensor_type.name
        nbytes = weights // tensor_type.block_weights * tensor_type.block_bytes
    else:  # a type newer than the table reaches to the next tensor, or to the end of the file
        following = bisect_right(starts, start)
        end = starts[following] if following < len(starts) else len(cursor.data)
        type_name = f"{UNKNOWN_TYPE}{info.type_number}"
        nbytes = max(1, end - start)
    return Tensor(info.name, info.shape, type_name, cursor.path, start, nbytes)
