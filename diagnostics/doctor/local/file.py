"""The model file: its structure, its metadata and its weights."""

import math
from collections.abc import Sized

import numpy as np

from tokenglass.configs import InputError, size
from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.engine.errors import Unsupported

AGAIN = "Download or convert the model again."
_PLAUSIBLE = {  # wide ranges: outside them no trained model works
    "context_length": (8, 2**31),
    "embedding_length": (1, 2**20),
    "block_count": (1, 4096),
    "rope.freq_base": (1, 1e12),
    "attention.layer_norm_rms_epsilon": (0, 1e-2),
    "attention.layer_norm_epsilon": (0, 1e-2),
}
_BLOCK = 1 << 18  # weights dequantised at a time


def structure(exam: Exam) -> Result:
    try:
        header = exam.header
    except InputError as error:
        return Result("fail", str(error), advice=AGAIN)
    evidence = {"bytes": header.size, "tensors": len(header.tensors), "fingerprint": header.fingerprint}
    return Result("pass", f"All {len(header.tensors)} tensors lie within the file's {size(header.size)}.", evidence)


def metadata(exam: Exam) -> Result:
    header, wrong = exam.header, {}
    for key, (low, high) in _PLAUSIBLE.items():
        if isinstance(value := header.get(key), int | float) and not low <= value <= high:
            wrong[f"{header.architecture}.{key}"] = str(value)
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    count = len(tokens) if isinstance(tokens, Sized) else math.inf
    for key, value in header.metadata.items():
        if key.startswith("tokenizer.ggml.") and key.endswith("_token_id") and isinstance(value, int):
            wrong |= {key: str(value)} if count <= value < 2**32 - 1 else {}  # all ones means "none"
    if wrong:
        listed = ", ".join(f"{key} is {value}" for key, value in wrong.items())
        return Result("fail", f"Impossible metadata: {listed}.", wrong, AGAIN)
    return Result("pass", "Sizes, constants and special token ids are plausible.", {"keys": len(header.metadata)})


def loads(exam: Exam) -> Result:
    try:
        model = exam.model
    except Unsupported:
        raise
    except InputError as error:
        return Result("fail", str(error), advice=f"{AGAIN} A very new architecture may need a newer llama.cpp.")
    evidence = {"architecture": model.header.architecture, "layers": model.layers, "generates": bool(model.generates)}
    return Result("pass", f"llama.cpp loads it as {model.header.architecture}, {model.layers} layers.", evidence)


def finite(exam: Exam) -> Result:
    tensors, done = exam.header.tensors, 0
    damaged, empty, unread = {}, [], []
    total = sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        exam.lab.progress("Scanning the weights", done, total)
        done += tensor.nbytes
        if not (table := exam.lab.weights(tensor)).readable:
            unread.append(tensor.name)
            continue
        bad = 0 if table.sound() else sum(np.count_nonzero(~np.isfinite(values)) for values in table.blocks(_BLOCK))
        if bad:
            damaged[tensor.name] = int(bad)
        elif table.count > 1 and not any(values.any() for values in table.blocks(_BLOCK)):
            empty.append(tensor.name)
    evidence = {"tensors": len(tensors) - len(unread), "non_finite": damaged, "all_zero": empty, "not_read": unread}
    if damaged:
        listed = ", ".join(f"{name} ({count})" for name, count in list(damaged.items())[:4])
        return Result("fail", f"NaN or infinite weights in {len(damaged)} of the tensors: {listed}.", evidence, AGAIN)
    if empty:
        return Result("warn", f"Whole matrices are zero: {', '.join(empty[:4])}.", evidence, AGAIN)
    return Result("pass", f"Every weight in {evidence['tensors']} tensors is finite.", evidence)


CHECKS = group("file", structure, metadata, loads) | group("weights", finite)
