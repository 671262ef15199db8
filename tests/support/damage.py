"""Damaged copies of a GGUF, made by overwriting its bytes."""

import shutil
import struct
from pathlib import Path

import gguf
import numpy as np

from support import tiny
from tokenglass.engine.models.gguf.cursor import Array
from tokenglass.engine.models.gguf.header import read_header

HEADER_BYTES = 4 << 20  # how far into a file a key is looked for
TYPE_BYTES = 4  # GGUF writes a value's type between its key and the value
ARRAY_HEAD_BYTES = 12  # the type of an array's items, and their count
Q8_0_BYTES = 34  # of a block


def copy(source, folder):
    return shutil.copyfile(source, folder / "damaged.gguf")


def _changed_metadata(header, changes):
    metadata = {}
    for key, value in header.metadata.items():
        metadata[key] = value.read() if isinstance(value, Array) else value
    for key, change in changes.items():
        metadata[key] = change(metadata.get(key)) if callable(change) else change
    return {key: value for key, value in metadata.items() if value is not None}


def _count_rows(entry):
    return int(np.prod(entry.shape[1:]))


def _tensor_bytes(entry):
    """Maps a tensor's bytes in numpy's order of dimensions, which is the reverse of GGUF's."""
    row_bytes = entry.nbytes // _count_rows(entry)
    shape = (*reversed(entry.shape[1:]), row_bytes)
    return np.memmap(entry.file, np.uint8, "r", entry.offset, shape)


def rewrite(source, target, keys=None, without=(), extra=None):
    """Writes a copy with other metadata, `without` some tensors and with `extra` ones, and returns its path.

    A key's new value may be None, which drops it, or a function of the old one.
    """
    header = read_header(Path(source))
    metadata = _changed_metadata(header, keys or {})
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(target, architecture)
    for key, value in metadata.items():
        tiny.add_key(writer, key, value)
    for entry in header.tensors:
        if entry.name not in without:
            writer.add_tensor(entry.name, _tensor_bytes(entry), raw_dtype=gguf.GGMLQuantizationType[entry.type])
    for name, data in (extra or {}).items():
        writer.add_tensor(name, data)
    tiny.finish(writer)
    return target


def find_tensor(path, name):
    """A tensor's entry in the file's header."""
    return next(entry for entry in read_header(Path(path)).tensors if entry.name == name)


def _writable_rows(path, entry):
    data = np.memmap(path, np.uint8, "r+", entry.offset, (entry.nbytes,))
    return data.reshape(_count_rows(entry), -1)


def tensor(path, name):
    """A tensor's bytes, writable, with a row for each of its rows."""
    return _writable_rows(path, find_tensor(path, name))


def value_at(path, key):
    """The offset of a metadata value."""
    stored_key = struct.pack("<Q", len(key)) + key.encode()
    with open(path, "rb") as file:
        key_offset = file.read(HEADER_BYTES).index(stored_key)
    return key_offset + len(stored_key) + TYPE_BYTES


def overwrite(path, offset, form, value):
    """Writes a value at an offset, packed by `form`, a format of the `struct` module."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(struct.pack(f"<{form}", value))


def set_value(path, key, form, value):
    overwrite(path, value_at(path, key), form, value)


def set_token_type(path, token, kind):
    first_item = value_at(path, "tokenizer.ggml.token_type") + ARRAY_HEAD_BYTES
    overwrite(path, first_item + token * struct.calcsize("<i"), "i", kind)


def unpermute(path, head_size=64):
    """Puts Q and K back in the row order of the safetensors, as a converter that forgot to permute would."""
    for entry in read_header(path).tensors:
        if entry.name.endswith(("attn_q.weight", "attn_k.weight")):
            rows = _writable_rows(path, entry)
            pairs_by_head = rows.reshape(-1, head_size // 2, 2, rows.shape[1])
            halves_by_head = pairs_by_head.swapaxes(1, 2)
            rows[:] = halves_by_head.reshape(rows.shape).copy()


def outlier_keys(path, factor=64, head_size=64):
    """Gives a Q8_0 model a few very large values in its keys, as Qwen 2 has, and changes nothing that it computes."""
    for entry in read_header(path).tensors:
        scale = {"attn_k": factor, "attn_q": 1 / factor}.get(entry.name.split(".")[-2])
        if scale:
            rows = _writable_rows(path, entry)
            blocks = rows.view(np.float16).reshape(-1, head_size // 2, 2, rows.shape[1] // Q8_0_BYTES, Q8_0_BYTES // 2)
            blocks[:, [0, -1], :, :, 0] *= scale  # a block starts with its scale; RoPE turns a pair of rows together
