"""What is inside a model file, and how two files differ. It runs in the worker."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenglass.configs import MIB, Settings
from tokenglass.engine.models.gguf.header import Array, Tensor
from tokenglass.engine.worker.lab import Lab

SAMPLED = 1 << 16  # weights of each tensor, in rows that are evenly spread


def plain(value: Any) -> Any:
    """A metadata value as JSON can hold it."""
    if isinstance(value, Array):
        return f"({len(value)} items)"
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _statistics(lab: Lab, tensor: Tensor, exact: bool) -> dict[str, Any]:
    table = lab.weights(tensor)
    if not table.readable:
        return {}
    step = 1 if exact else math.ceil(table.count / max(1, SAMPLED // table.width))
    count, bad, total, squares, low, high = 0, 0, 0.0, 0.0, math.inf, -math.inf
    for block in table.blocks(MIB) if step == 1 else [table.rows(range(0, table.count, step))]:
        values = block[np.isfinite(block)].astype(np.float64)
        count, bad, total, squares = (
            count + values.size,
            bad + block.size - values.size,
            total + values.sum(),
            squares + float(values @ values),
        )
        low, high = min(low, values.min(initial=math.inf)), max(high, values.max(initial=-math.inf))
    figures = {"mean": total / count, "rms": math.sqrt(squares / count), "min": low, "max": high} if count else {}
    return {key: float(f"{value:.4g}") for key, value in figures.items()} | {"non_finite": bad, "sampled": step > 1}


def tensors(lab: Lab, settings: Settings, exact: bool) -> list[dict[str, Any]]:
    found, every = [], lab.header(settings).tensors
    for done, each in enumerate(every):
        lab.progress("Reading the tensors", done, len(every))
        found.append({"name": each.name, "type": each.type, "shape": each.shape, **_statistics(lab, each, exact)})
    return found


def _key(name: str, a: Any, b: Any) -> Iterator[dict[str, Any]]:
    ours, theirs = (each.read() if isinstance(each, Array) else each for each in (a, b))
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs) > 8:
        places = [at for at, pair in enumerate(zip(ours, theirs, strict=True)) if repr(pair[0]) != repr(pair[1])]
        for at in places[:1]:
            yield {
                "key": f"{name}[{at}]" + f" and {len(places) - 1:,} more" * (len(places) > 1),
                "a": plain(ours[at]),
                "b": plain(theirs[at]),
            }
    elif repr(ours) != repr(theirs):
        yield {"key": name, "a": plain(a), "b": plain(b)}


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    with a.file.open("rb") as ours, b.file.open("rb") as theirs:
        ours.seek(a.offset), theirs.seek(b.offset)
        sizes = (min(MIB, a.nbytes - at) for at in range(0, a.nbytes, MIB))
        return all(ours.read(size) == theirs.read(size) for size in sizes)


def differences(lab: Lab, first: Settings, second: Settings) -> dict[str, Any] | None:
    """None for one and the same file. Tensors whose type differs are only counted, since their values must."""
    a, b = lab.header(first), lab.header(second)
    if a.path == b.path:
        return None
    keys = [each for name in a.metadata | b.metadata for each in _key(name, a.metadata.get(name), b.metadata.get(name))]
    ours, theirs = ({tensor.name: tensor for tensor in header.tensors} for header in (a, b))
    changed, retyped, names = [], Counter[str](), ours | theirs
    for done, name in enumerate(names):
        lab.progress("Comparing the files", done, len(names))
        x, y = ours.get(name), theirs.get(name)
        if not (x and y and x.shape == y.shape):
            changed.append(
                {"name": name, "a": x and "×".join(map(str, x.shape)), "b": y and "×".join(map(str, y.shape))}
            )
        elif x.type != y.type:
            retyped[f"{x.type} → {y.type}"] += 1
        elif not _same_bytes(x, y):
            sides = (_statistics(lab, each, True) for each in (x, y))
            said = [
                f"rms {s.get('rms')}" + f", {s.get('non_finite')} not finite" * bool(s.get("non_finite")) for s in sides
            ]
            changed.append({"name": name, "a": said[0], "b": said[1] + ", other values" * (said[0] == said[1])})
    return {"keys": keys, "tensors": changed, "types": dict(retyped)}
