"""Jobs that tell what is inside a model file, and how two files differ."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokenglass.configs import MIB, Settings
from tokenglass.engine.models.gguf.cursor import Array
from tokenglass.engine.models.gguf.header import Header, Tensor
from tokenglass.engine.native.arrays import Floats
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.model import open_table

_SAMPLED_WEIGHTS = 1 << 16  # of each tensor, in rows that are evenly spread
_WEIGHTS_PER_BLOCK = 1 << 20
_LONGEST_LIST_SHOWN = 8  # of two longer ones, only the first item that differs is shown


def json_value(value: Any) -> Any:
    """A metadata value as JSON can hold it."""
    if isinstance(value, Array):
        return f"({len(value)} items)"
    if isinstance(value, list):
        return [json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def tensors(lab: Lab, settings: Settings, exact: bool) -> list[dict[str, Any]]:
    """Each tensor's name, type and shape, with statistics of all its weights if `exact`, or else of a sample."""
    all_tensors = lab.header(settings).tensors
    rows = []
    for done, tensor in enumerate(all_tensors):
        lab.progress("Reading the tensors", done, len(all_tensors))
        statistics = _statistics(tensor, exact=exact)
        rows.append({"name": tensor.name, "type": tensor.type, "shape": tensor.shape, **statistics})
    return rows


def differences(lab: Lab, first: Settings, second: Settings) -> dict[str, Any] | None:
    """The metadata and tensors in which two models' files differ, or None for one and the same file.

    Tensors whose type differs are only counted, since their values must differ too.
    """
    header_a = lab.header(first)
    header_b = lab.header(second)
    if header_a.path == header_b.path:
        return None
    changed_keys = _changed_keys(header_a, header_b)

    tensors_a = {tensor.name: tensor for tensor in header_a.tensors}
    tensors_b = {tensor.name: tensor for tensor in header_b.tensors}
    names = list(tensors_a | tensors_b)
    changed_tensors = []
    changed_types = Counter[str]()
    for done, name in enumerate(names):
        lab.progress("Comparing the files", done, len(names))
        a = tensors_a.get(name)
        b = tensors_b.get(name)
        if a is None or b is None or a.shape != b.shape:
            changed_tensors.append({"name": name, "a": _shape_text(a), "b": _shape_text(b)})
        elif a.type != b.type:
            changed_types[f"{a.type} → {b.type}"] += 1
        elif not _same_bytes(a, b):
            changed_tensors.append(_changed_values(a, b))
    return {"keys": changed_keys, "tensors": changed_tensors, "types": dict(changed_types)}


def _statistics(tensor: Tensor, *, exact: bool) -> dict[str, Any]:
    """Figures about a tensor's weights. There are none if its type cannot be read."""
    table = open_table(tensor)
    if not table.readable:
        return {}
    sampled_rows = max(1, _SAMPLED_WEIGHTS // table.width)
    row_step = 1 if exact else math.ceil(table.count / sampled_rows)
    if row_step == 1:
        return _summarise(table.blocks(_WEIGHTS_PER_BLOCK)) | {"sampled": False}
    sample = table.rows(range(0, table.count, row_step))
    return _summarise([sample]) | {"sampled": True}


def _summarise(blocks: Iterable[Floats]) -> dict[str, Any]:
    """The mean, RMS and extremes of the finite weights, to four digits, and the number of the others."""
    count = 0
    non_finite = 0
    total = 0.0
    sum_of_squares = 0.0
    lowest = math.inf
    highest = -math.inf
    for block in blocks:
        values = block[np.isfinite(block)].astype(np.float64)
        count += values.size
        non_finite += block.size - values.size
        total += values.sum()
        sum_of_squares += float(values @ values)
        lowest = min(lowest, values.min(initial=math.inf))
        highest = max(highest, values.max(initial=-math.inf))
    if not count:
        return {"non_finite": non_finite}
    figures = {"mean": total / count, "rms": math.sqrt(sum_of_squares / count), "min": lowest, "max": highest}
    rounded = {name: float(f"{value:.4g}") for name, value in figures.items()}
    return {**rounded, "non_finite": non_finite}


def _changed_keys(a: Header, b: Header) -> list[dict[str, Any]]:
    changes = []
    for key in a.metadata | b.metadata:
        change = _changed_key(key, a.metadata.get(key), b.metadata.get(key))
        if change:
            changes.append(change)
    return changes


def _changed_key(key: str, a: Any, b: Any) -> dict[str, Any] | None:
    """How a key's two values differ, if they do. They are compared by repr, so NaN equals NaN and 1 is not 1.0."""
    whole_a = a.read() if isinstance(a, Array) else a
    whole_b = b.read() if isinstance(b, Array) else b
    both_lists = isinstance(whole_a, list) and isinstance(whole_b, list)
    if both_lists and len(whole_a) == len(whole_b) and len(whole_a) > _LONGEST_LIST_SHOWN:
        return _changed_items(key, whole_a, whole_b)
    if repr(whole_a) == repr(whole_b):
        return None
    return {"key": key, "a": json_value(a), "b": json_value(b)}


def _changed_items(key: str, a: list[Any], b: list[Any]) -> dict[str, Any] | None:
    """The first item in which two lists of one length differ, if any."""
    indices = [index for index in range(len(a)) if repr(a[index]) != repr(b[index])]
    if not indices:
        return None
    first = indices[0]
    label = f"{key}[{first}]"
    if len(indices) > 1:
        label += f" and {len(indices) - 1:,} more"
    return {"key": label, "a": json_value(a[first]), "b": json_value(b[first])}


def _shape_text(tensor: Tensor | None) -> str | None:
    if tensor is None:
        return None
    return "×".join(map(str, tensor.shape))


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    with a.file.open("rb") as file_a, b.file.open("rb") as file_b:
        file_a.seek(a.offset)
        file_b.seek(b.offset)
        for start in range(0, a.nbytes, MIB):
            size = min(MIB, a.nbytes - start)
            if file_a.read(size) != file_b.read(size):
                return False
    return True


def _changed_values(a: Tensor, b: Tensor) -> dict[str, Any]:
    """A row for two tensors that differ only in their weights."""
    text_a = _values_text(a)
    text_b = _values_text(b)
    if text_a == text_b:
        text_b += ", other values"
    return {"name": a.name, "a": text_a, "b": text_b}


def _values_text(tensor: Tensor) -> str:
    statistics = _statistics(tensor, exact=True)
    text = f"rms {statistics.get('rms')}"
    if statistics.get("non_finite"):
        text += f", {statistics['non_finite']} not finite"
    return text
