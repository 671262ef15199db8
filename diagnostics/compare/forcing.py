"""Teacher forcing: run fixed tokens through a context and compare the distributions. It runs in the worker."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare.divergence import CPU_ONLY, REFERENCE, Divergence, Limits, expected_loss
from tokenglass.diagnostics.compare.layers import Layers
from tokenglass.diagnostics.compare.reference import Reference, Rows, Scores, Top
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine import tiles
from tokenglass.engine.events import Step
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats, Sequence, likeliest

KEPT = 128  # tokens of a reference distribution; the rest count as one, so memory does not depend on the vocabulary
_NOISE_BATCHES = 64, 16  # flash attention changes kernel at about the first size


def steps(tokens: list[int], size: int, start: int = 0, end: int | None = None) -> list[Step]:
    """Calls of `size` tokens, with logits at every position that a call can give."""
    return [Step(at, tokens[at:stop], stop - at) for at, stop in tiles.spans(tokens, size, start, end)]


def log_softmax(logits: Floats) -> Floats:
    """All NaN if any logit is NaN or +inf."""
    if not math.isfinite(peak := float(logits.max())):
        return np.full_like(logits, np.nan)
    shifted = np.maximum(logits - np.float32(peak), np.float32(-80))
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result


def run(sequence: Sequence, plan: Iterable[Step], layers: Layers | None = None) -> Iterator[tuple[int, Floats]]:
    """The position and log-probabilities of each output. A step longer than the batch is split as a prefill is."""
    for step in plan:
        sequence.begin(step)
        start, tokens, outputs = step
        for at, end in tiles.spans(tokens, sequence.batch):
            part = tokens[at:end]
            wanted = max(0, min(outputs - (len(tokens) - at - len(part)), len(part), sequence.most_outputs))
            sequence.decode(part, wanted)
            if layers:
                layers.place(start + at, len(part), wanted)
            for back in range(wanted, 0, -1):
                yield start + at + len(part) - back, log_softmax(sequence.logits(-back))


def fresh(lab: Lab, settings: Settings, plan: list[Step], label: str = "") -> Rows:
    """`run` on a new context, with progress if there is a label."""
    with lab.sequence(settings) as sequence:
        for index, step in enumerate(plan):
            if label and index % 8 == 0:
                lab.progress(label, index, len(plan))
            yield from run(sequence, [step])


@dataclass
class Local:
    """This build under some settings, as a reference."""

    name: str
    settings: Settings

    def logprobs(self, lab: Lab, ids: list[int], calls: list[Step] | None = None) -> Rows:
        return fresh(lab, self.settings, calls or steps(ids, 32), f"Running {self.name}")


def keep(name: str, rows: Rows) -> Scores:
    tops = {}
    for position, logprobs in rows:
        ids = likeliest(np.nan_to_num(logprobs), KEPT)
        tops[position] = Top(ids, logprobs[ids])
    return Scores(name, tops)


def score(lab: Lab, reference: Reference, ids: list[int], calls: list[Step] | None = None) -> Scores:
    return keep(reference.name, reference.logprobs(lab, ids, calls))


def kl_terms(reference: Floats, other: Floats) -> float:
    """KL(reference, other) over some tokens, in the form whose every term is positive: a lower bound on the whole."""
    p, q = np.exp(reference, dtype=np.float64), np.exp(other, dtype=np.float64)
    total = float((p * (reference - other) - p + q).sum())
    return max(0.0, total) if math.isfinite(total) else math.inf


def compare(scores: Scores, rows: Rows) -> Divergence:
    """A position that comes again replaces its earlier value, as it does in the cache."""
    kl, same_top = {}, {}
    for position, logprobs in rows:
        if top := scores.tops.get(position):
            sides = [top.logprobs, logprobs[top.ids]]
            rests = [np.log(np.maximum(1 - np.exp(side, dtype=np.float64).sum(), 1e-5)) for side in sides]
            kl[position] = kl_terms(np.append(sides[0], rests[0]), np.append(sides[1], rests[1]))
            same_top[position] = bool(logprobs.argmax() == top.ids[0])
    return Divergence(scores.name, kl, same_top)


def _touchiness(lab: Lab, settings: Settings, tokens: list[int]) -> Divergence:
    """The same calls on the plainest path, with the cache in 16 bits and in 32. A fault of that path is in both."""
    plan, plain = steps(tokens, 8), settings.changed(REFERENCE)
    exact = keep("a 32-bit cache", fresh(lab, plain.changed(cache_type_k="f32", cache_type_v="f32"), plan))
    return compare(exact, fresh(lab, plain, plan))


def limits(lab: Lab, settings: Settings) -> Limits:
    """Limits from this model's noise floor: the same tokens in one batch, and half of them one at a time."""
    key = ("limits", lab.identity(settings), settings.flash_attn, settings.cache_type_k, settings.cache_type_v)
    if key not in lab.memo:
        loose = bool(expected_loss(settings) or lab.header(settings).get("expert_count"))
        small = settings.changed(CPU_ONLY, context=256, batch=None, ubatch=None)
        for size in _NOISE_BATCHES:
            lab.progress("Measuring the noise floor")
            with lab.sequence(small) as sequence:
                tokens = prose_tokens(sequence.vocab, size)
                batched = keep("one batch", run(sequence, steps(tokens, size)))
                noise = compare(batched, run(sequence, [Step(0, tokens[: size // 2], 0), *steps(tokens, 1, size // 2)]))
            capped = noise.mean > Limits.cap(loose) or noise.worst > 5 * Limits.cap(loose)
            touchy = _touchiness(lab, small, tokens) if capped else None
            lab.memo[key] = Limits.above(noise, loose=loose, touchy=touchy)
            if noise.mean < lab.memo[key].mean:  # otherwise that batch met a fault, not noise
                break
    found: Limits = lab.memo[key]
    return found
