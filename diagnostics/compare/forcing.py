"""Teacher forcing: run fixed tokens through a context, and compare the distributions. It runs in the worker."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.compare.divergence import (
    CPU_ONLY,
    REFERENCE,
    Divergence,
    Limits,
    exceeds_noise_cap,
    expected_loss,
)
from tokenglass.diagnostics.compare.layers import LayerSketcher
from tokenglass.diagnostics.compare.reference import Reference, Rows, Scores, Top
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine import tiles
from tokenglass.engine.events import Step
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.sequence import Floats, Sequence, likeliest

Key = TypeVar("Key")  # a token, by its id or its text

CALL_SIZE = 32  # tokens in a call, where the caller has no batch shape of its own to try
STEPS_PER_PROGRESS = 8
# Only the likeliest tokens of a reference's distribution are kept, and the rest count as one, so that memory does not
# depend on the vocabulary.
_KEPT_TOKENS = 128
_LEAST_REMAINING_PROBABILITY = 1e-5
_LOWEST_RELATIVE_LOGIT = -80  # a logit that is further below the highest is raised to this
_NOISE_BATCHES = (64, 16)  # flash attention changes kernel at about the first size
_NOISE_CONTEXT = 256
_SENSITIVITY_CALL_SIZE = 8


def steps(tokens: list[int], size: int, start: int = 0, end: int | None = None) -> list[Step]:
    """Plan the calls that add `tokens[start:end]`, `size` at a time, each asking for logits at all its positions."""
    spans = tiles.spans(tokens, size, start, end)
    return [Step(first, tokens[first:stop], outputs=stop - first) for first, stop in spans]


def log_softmax(logits: Floats) -> Floats:
    """Turn logits into log-probabilities. All of them are NaN if any logit is NaN or +inf."""
    peak = float(logits.max())
    if not math.isfinite(peak):
        return np.full_like(logits, np.nan)
    shifted = np.maximum(logits - np.float32(peak), np.float32(_LOWEST_RELATIVE_LOGIT))
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def run(
    sequence: Sequence, plan: Iterable[Step], sketcher: LayerSketcher | None = None
) -> Iterator[tuple[int, Floats]]:
    """Make the calls of a plan, and yield the position and log-probabilities of each output.

    A step that is longer than the batch is split as a prefill is.
    """
    for step in plan:
        sequence.prepare_step(step)
        first_output = len(step.tokens) - step.outputs  # a step's outputs are its last tokens
        for start, end in tiles.spans(step.tokens, sequence.batch):
            tokens = step.tokens[start:end]
            wanted = max(0, end - first_output)
            outputs = min(wanted, len(tokens), sequence.most_outputs)
            sequence.decode(tokens, outputs)
            if sketcher:
                sketcher.store_call(step.start + start, len(tokens), outputs)
            for from_end in range(outputs, 0, -1):
                yield step.start + end - from_end, log_softmax(sequence.logits(-from_end))


def run_on_new_context(lab: Lab, settings: Settings, plan: list[Step], label: str = "") -> Rows:
    """`run` a plan on a new context. With a label, it reports its progress."""
    with lab.sequence(settings) as sequence:
        for done, step in enumerate(plan):
            if label and done % STEPS_PER_PROGRESS == 0:
                lab.progress(label, done, len(plan))
            yield from run(sequence, [step])


@dataclass
class LocalReference:
    """A reference that is this build of llama.cpp under some settings."""

    name: str
    settings: Settings

    def logprobs(self, lab: Lab, ids: list[int], calls: list[Step] | None = None) -> Rows:
        plan = calls or steps(ids, CALL_SIZE)
        return run_on_new_context(lab, self.settings, plan, label=f"Running {self.name}")


def keep_likeliest(name: str, rows: Rows) -> Scores:
    """Keep the likeliest tokens of each row, as the scores of a reference with this name."""
    tops = {}
    for position, logprobs in rows:
        ids = likeliest(np.nan_to_num(logprobs), _KEPT_TOKENS)
        tops[position] = Top(ids, logprobs[ids])
    return Scores(name, tops)


def score(lab: Lab, reference: Reference, ids: list[int], calls: list[Step] | None = None) -> Scores:
    """Run a reference on these tokens, and keep its likeliest tokens at each position."""
    return keep_likeliest(reference.name, reference.logprobs(lab, ids, calls))


def kl_terms(reference: Floats, other: Floats) -> float:
    """KL(reference, other), given the log-probabilities of some or all tokens.

    It is summed in the form whose every term is positive, so a part of the vocabulary gives a lower bound on the whole.
    """
    p = np.exp(reference, dtype=np.float64)
    q = np.exp(other, dtype=np.float64)
    total = float((p * (reference - other) - p + q).sum())
    if not math.isfinite(total):
        return math.inf
    return max(0.0, total)


def kl_lower_bound(first: dict[Key, float], second: dict[Key, float]) -> float:
    """A lower bound on KL, in whichever direction is larger, from the log-probabilities of the likeliest tokens."""
    return max(_one_way_lower_bound(first, second), _one_way_lower_bound(second, first))


def _one_way_lower_bound(reference: dict[Key, float], other: dict[Key, float]) -> float:
    """A token that `other` does not list gets the value that is closest to the reference's, of those it could have."""
    ceiling = min(other.values())
    other_logprobs = [other.get(token, min(logprob, ceiling)) for token, logprob in reference.items()]
    return kl_terms(np.array(list(reference.values()), np.float32), np.array(other_logprobs, np.float32))


def _with_remainder(logprobs: Floats) -> Floats:
    """Append one log-probability that stands for all the other tokens."""
    remainder = 1 - np.exp(logprobs, dtype=np.float64).sum()
    return np.append(logprobs, np.log(np.maximum(remainder, _LEAST_REMAINING_PROBABILITY)))


def compare(scores: Scores, rows: Rows) -> Divergence:
    """Compare rows with a reference's scores, at the positions that both have.

    A position that comes again replaces its earlier value, as it does in the cache.
    """
    kl = {}
    same_top = {}
    for position, logprobs in rows:
        top = scores.tops.get(position)
        if top is None:
            continue
        kl[position] = kl_terms(_with_remainder(top.logprobs), _with_remainder(logprobs[top.ids]))
        same_top[position] = bool(logprobs.argmax() == top.ids[0])
    return Divergence(scores.name, kl, same_top)


def limits(lab: Lab, settings: Settings) -> Limits:
    """The limits for this model and cache. They are measured once, which replaces the lab's open context."""
    key = ("limits", lab.identity(settings), settings.flash_attn, settings.cache_type_k, settings.cache_type_v)
    if key not in lab.memo:
        lab.memo[key] = _measure_limits(lab, settings)
    measured: Limits = lab.memo[key]
    return measured


def _measure_limits(lab: Lab, settings: Settings) -> Limits:
    """Set limits above the noise floor of the first batch size that shows only noise, or else of the last."""
    loose = bool(expected_loss(settings) or lab.header(settings).get("expert_count"))
    on_cpu = settings.changed(CPU_ONLY, context=_NOISE_CONTEXT, batch=None, ubatch=None)
    for batch_size in _NOISE_BATCHES:
        lab.progress("Measuring the noise floor")
        with lab.sequence(on_cpu) as sequence:
            tokens = prose_tokens(sequence.vocab, batch_size)
            noise = _noise_floor(sequence, tokens, batch_size)
        sensitivity = None
        if noise.median == 0:  # some CPUs round alike in any batch, so another change must show what rounding does
            sensitivity = _rounding_sensitivity(lab, on_cpu, tokens)
            noise = max(noise, sensitivity)
        elif exceeds_noise_cap(noise, loose=loose):
            sensitivity = _rounding_sensitivity(lab, on_cpu, tokens)
        measured = Limits.above(noise, loose=loose, sensitivity=sensitivity)
        if noise.mean < measured.mean:  # otherwise that batch met a fault, not noise
            break
    return measured


def _noise_floor(sequence: Sequence, tokens: list[int], batch_size: int) -> Divergence:
    """Compare the tokens run in one batch with their second half run one at a time."""
    batched = keep_likeliest("one batch", run(sequence, steps(tokens, batch_size)))
    half = batch_size // 2
    one_at_a_time = [Step(0, tokens[:half], outputs=0), *steps(tokens, size=1, start=half)]
    return compare(batched, run(sequence, one_at_a_time))


def _rounding_sensitivity(lab: Lab, settings: Settings, tokens: list[int]) -> Divergence:
    """Measure what rounding alone does to this model: the same calls with the cache in 16 bits and in 32.

    Both run on the plainest path, so a fault of that path is in both and does not count.
    """
    plan = steps(tokens, _SENSITIVITY_CALL_SIZE)
    with_16_bits = settings.changed(REFERENCE)
    with_32_bits = with_16_bits.changed(cache_type_k="f32", cache_type_v="f32")
    exact = keep_likeliest("a 32-bit cache", run_on_new_context(lab, with_32_bits, plan))
    return compare(exact, run_on_new_context(lab, with_16_bits, plan))
