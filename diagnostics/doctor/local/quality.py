"""Whether the model works at all, on the CPU reference: these expose a file that is wrong on every backend."""

import math

import numpy as np

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.diagnostics.tokens.texts import prose_tokens, random_words
from tokenglass.engine.events import Step
from tokenglass.engine.worker.sequence import Sequence

COPIES, BROKEN = 0.6, 0.3  # shares of a repeat predicted: a trained transformer is near 1, a broken one near 0
WORDS, _CUE, _GAP = 32, 4, 400
_MOST_BITS_PER_BYTE = 2.5  # small healthy models need about 1; letter frequencies alone need 4
_FILE = "This is the plain CPU path, so suspect the file: its {}. Convert it again, or try another GGUF."


def copied(sequence: Sequence, before: list[int], words: list[int], *, singly: bool = False) -> float:
    """Append `before` and then `words`, which have been shown once already: the share of them that is predicted."""
    tokens, start = before + words, len(sequence.tokens)
    plan = [Step(start, tokens[:-1], len(words) - _CUE)]
    if singly:
        plan = [Step(start + at, [token], int(at >= len(before) + _CUE - 1)) for at, token in enumerate(tokens[:-1])]
    hits = [int(row.argmax()) == tokens[position - start + 1] for position, row in forcing.run(sequence, plan)]
    return sum(hits) / len(hits)


def _copy(exam: Exam, gap: int) -> float:
    def measure() -> float:
        # The gap is random words too: across prose, even a wrong RoPE base finds the only list there is.
        with exam.lab.sequence(exam.reference.changed(context=768, batch=None, ubatch=32)) as sequence:
            words = random_words(sequence.vocab, WORDS + gap, seed=1)
            return copied(sequence, prose_tokens(sequence.vocab, 8) + words, words[:WORDS])

    return exam.once(("copy", gap), measure)


def _prose(exam: Exam) -> list[float]:
    """The log-probability of each token of some prose; NaN where the logits are not finite."""

    def measure() -> list[float]:
        tokens, plain = prose_tokens(exam.model.vocab, 97), exam.plain(context=256, batch=None, ubatch=None)
        return [float(row[tokens[at + 1]]) for at, row in plain.logprobs(exam.lab, tokens[:-1])]

    return exam.once("prose", measure)


def finite(exam: Exam) -> Result:
    logprobs = _prose(exam)
    if bad := [at for at, value in enumerate(logprobs) if math.isnan(value)]:
        summary = f"The logits are not finite at {len(bad)} of {len(logprobs)} positions, first at {bad[0]}."
        return Result("fail", summary, {"first_position": bad[0]}, _FILE.format("weights"))
    return Result("pass", f"The logits are finite at {len(logprobs)} positions.", {"positions": len(logprobs)})


def prose(exam: Exam) -> Result:
    logprobs, vocab = _prose(exam), exam.model.vocab
    if math.isnan(total := sum(logprobs)):
        return Result("skip", "The logits are not finite.")
    bits = -total / math.log(2) / sum(len(vocab.bytes_of(token)) for token in prose_tokens(vocab, 97)[1:])
    evidence = {"bits_per_byte": figure(bits), "perplexity": figure(float(np.exp(-total / len(logprobs))))}
    if bits > _MOST_BITS_PER_BYTE:
        summary = f"The model cannot predict plain English: {bits:.2f} bits per byte, where about 1 is usual."
        return Result("fail", summary, evidence, _FILE.format("weights or vocabulary order"))
    return Result("pass", f"Plain English costs {bits:.2f} bits per byte.", evidence)


def _judge(exam: Exam, gap: int, suspect: str) -> Result:
    share = _copy(exam, gap)
    summary = f"The model predicts {share:.0%} of {WORDS} random words repeated after a gap of {gap} tokens."
    evidence = {"copied": figure(share), "gap": gap}
    if share >= COPIES:
        return Result("pass", summary, evidence)
    if not exam.model.attends:
        return Result("warn", summary, evidence, "Recurrent models are weak at copying, so this proves nothing.")
    return Result("fail" if share < BROKEN else "warn", summary, evidence, _FILE.format(suspect))


def copy_short(exam: Exam) -> Result:
    return _judge(exam, 0, "attention weights, such as Q and K left unpermuted")


def copy_long(exam: Exam) -> Result:
    if 0 < exam.model.trained_context < _GAP + 2 * WORDS + 8:
        return Result("skip", f"The model was trained on only {exam.model.trained_context} tokens.")
    return _judge(exam, _GAP, "RoPE base or scaling" if _copy(exam, 0) >= BROKEN else "attention weights")


CHECKS = group("quality", finite, prose, copy_short, copy_long)
