"""Teacher forcing: run fixed tokens through a context and compare the distributions. It runs in the worker."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.divergence import CPU_ONLY, Divergence, Limits, expected_loss
from tokenglass.diagnostics.layers import Layers
from tokenglass.diagnostics.texts import prose_tokens
from tokenglass.engine.events import Step
from tokenglass.engine.host import Host
from tokenglass.engine.native.context import Context
from tokenglass.engine.native.graph import Floats
from tokenglass.engine.native.sampler import likeliest

KEPT = 128  # tokens of a reference distribution; the rest count as one, so memory does not depend on the vocabulary
_NOISE_BATCHES = 64, 16  # flash attention changes kernel at about the first size
Rows = Iterable[tuple[int, Floats]]


class Top(NamedTuple):
    ids: NDArray[np.intp]
    logprobs: Floats


Reference = dict[int, Top]


def steps(tokens: Sequence[int], size: int, start: int = 0, end: int | None = None) -> list[Step]:
    """Calls of `size` tokens, with logits at every position that a call can give."""
    parts = ((at, list(tokens[at:end][:size])) for at in range(start, len(tokens) if end is None else end, size))
    return [Step(at, part, len(part)) for at, part in parts]


def log_softmax(logits: Floats) -> Floats:
    """All NaN if any logit is NaN or +inf."""
    if not math.isfinite(peak := float(logits.max())):
        return np.full_like(logits, np.nan)
    shifted = np.maximum(logits - np.float32(peak), np.float32(-80))
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result


def run(context: Context, plan: Iterable[Step], layers: Layers | None = None) -> Iterator[tuple[int, Floats]]:
    """The position and log-probabilities of each output. A step longer than the batch is split as a prefill is."""
    for start, tokens, outputs in plan:
        context.seek(start)
        for at in range(0, len(tokens), context.batch):
            part = tokens[at : at + context.batch]
            wanted = max(0, min(outputs - (len(tokens) - at - len(part)), len(part), context.most_outputs))
            context.decode(part, wanted)
            if layers:
                layers.place(start + at, len(part), wanted)
            for back in range(wanted, 0, -1):
                yield start + at + len(part) - back, log_softmax(context.logits(-back))


def keep(rows: Rows) -> Reference:
    reference = {}
    for position, logprobs in rows:
        ids = likeliest(np.nan_to_num(logprobs), KEPT)
        reference[position] = Top(ids, logprobs[ids])
    return reference


def kl_terms(reference: Floats, other: Floats) -> float:
    """KL(reference, other) over some tokens, in the form whose every term is positive: a lower bound on the whole."""
    p, q = np.exp(reference, dtype=np.float64), np.exp(other, dtype=np.float64)
    total = float((p * (reference - other) - p + q).sum())
    return max(0.0, total) if math.isfinite(total) else math.inf


def compare(reference: Reference, rows: Rows) -> Divergence:
    """A position that comes again replaces its earlier value, as it does in the cache."""
    divergence = Divergence()
    for position, logprobs in rows:
        if top := reference.get(position):
            sides = [top.logprobs, logprobs[top.ids]]
            rests = [np.log(np.maximum(1 - np.exp(side, dtype=np.float64).sum(), 1e-5)) for side in sides]
            divergence.kl[position] = kl_terms(np.append(sides[0], rests[0]), np.append(sides[1], rests[1]))
            divergence.same_top[position] = int(logprobs.argmax()) == top.ids[0]
    return divergence


def limits(host: Host, settings: Settings) -> Limits:
    """Limits from this model's noise floor: the same tokens in one batch, and half of them one at a time."""
    key = ("limits", settings.model, settings.flash_attn, settings.cache_type_k, settings.cache_type_v)
    if key not in host.memo:
        context = host.context(settings.changed(CPU_ONLY, context=256, batch=None, ubatch=None))
        loose = bool(expected_loss(settings) or context.model.header.get("expert_count"))
        for size in _NOISE_BATCHES:
            host.progress("Measuring the noise floor")
            tokens = prose_tokens(context.model.vocab, size)
            batched = keep(run(context, steps(tokens, size)))
            singly = [Step(0, tokens[: size // 2], 0), *steps(tokens, 1, size // 2)]
            noise = compare(batched, run(context, singly))
            host.memo[key] = Limits.above(noise, loose=loose)
            if noise.mean < host.memo[key].mean:  # otherwise that batch met a fault, not noise
                break
    found: Limits = host.memo[key]
    return found
