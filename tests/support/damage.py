"""Damaged copies of a GGUF, made by overwriting its bytes."""

import shutil
import struct
from pathlib import Path

import gguf
import numpy as np

from support import tiny
from tokenglass.engine.models.gguf.header import Array, read_header


def copy(source, folder):
    return shutil.copyfile(source, folder / "damaged.gguf")


def rewrite(source, target, keys=None, without=(), extra=None):
    """A copy with other metadata. A key's new value may be None, which drops it, or a function of the old one."""
    header = read_header(Path(source))
    values = {key: value.read() if isinstance(value, Array) else value for key, value in header.metadata.items()}
    values |= {key: new(values.get(key)) if callable(new) else new for key, new in (keys or {}).items()}
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            tiny.add_key(writer, key, value)
    for each in (each for each in header.tensors if each.name not in without):
        data = np.memmap(
            each.file, np.uint8, "r", each.offset, (*each.shape[:0:-1], each.nbytes // int(np.prod(each.shape[1:])))
        )
        writer.add_tensor(each.name, data, raw_dtype=gguf.GGMLQuantizationType[each.type])
    for name, data in (extra or {}).items():
        writer.add_tensor(name, data)
    tiny.finish(writer)
    return target


def tensor(path, name):
    """A tensor's bytes, writable, with a row for each of its rows."""
    found = next(each for each in read_header(Path(path)).tensors if each.name == name)
    data = np.memmap(path, np.uint8, "r+", found.offset, (found.nbytes,))
    return data.reshape(int(np.prod(found.shape[1:])), -1)


def value_at(path, key):
    """The offset of a metadata value."""
    with open(path, "rb") as file:
        return file.read(4 << 20).index(struct.pack("<Q", len(key)) + key.encode()) + 8 + len(key) + 4


def overwrite(path, offset, form, value):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(struct.pack(f"<{form}", value))


def set_value(path, key, form, value):
    overwrite(path, value_at(path, key), form, value)


def set_token_type(path, token, kind):
    overwrite(path, value_at(path, "tokenizer.ggml.token_type") + 12 + 4 * token, "i", kind)


def unpermute(path, head_size=64):
    """Put Q and K back in the row order of the safetensors, as a converter that forgot to permute would."""
    for each in read_header(path).tensors:
        if each.name.endswith(("attn_q.weight", "attn_k.weight")):
            rows = np.memmap(path, np.uint8, "r+", each.offset, (each.shape[1], each.nbytes // each.shape[1]))
            rows[:] = rows.reshape(-1, head_size // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape).copy()
