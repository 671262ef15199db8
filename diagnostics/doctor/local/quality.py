"""Whether the model works at all, on the CPU reference: these expose a file that is wrong on every backend."""

import math
import random
from typing import NamedTuple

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
_ORDER_SAVES = (
    0.25  # of the cost of the same tokens shuffled: healthy models save over half, damaged ones next to nothing
)
_LOST_WITHOUT_FRAME = 1.3  # times the cost of framed prose; for most chat models the two are about equal
_WRITE, _REPEAT = "Write a few paragraphs of plain prose, on any subject.", "Repeat this list exactly:"
_FILE = "This is the plain CPU path, so suspect the file: its {}. Convert it again, or try another GGUF."


def quoted(exam: Exam, *starts: str) -> str:
    """The model's keys that begin so, with their values: what a suspicion can be checked against."""
    wanted = tuple(f"{exam.header.architecture}.{start}" for start in starts)
    keys = {key: value for key, value in exam.header.metadata.items() if key.startswith(wanted)}
    shown = (f"{key} = {format(value, '.10g' if isinstance(value, float) else '')}" for key, value in keys.items())
    return ", ".join(shown) or f"it has no {wanted[0]}* key"


def copied(sequence: Sequence, before: list[int], words: list[int], *, singly: bool = False) -> float:
    """Append `before` and then `words`, which have been shown once already: the share of them that is predicted."""
    tokens, start = before + words, len(sequence.tokens)
    plan = [Step(start, tokens[:-1], len(words) - _CUE)]
    if singly:
        plan = [Step(start + at, [token], int(at >= len(before) + _CUE - 1)) for at, token in enumerate(tokens[:-1])]
    hits = [int(row.argmax()) == tokens[position - start + 1] for position, row in forcing.run(sequence, plan)]
    return sum(hits) / len(hits)


def _frame(exam: Exam, question: str, room: int) -> list[int] | None:
    """Some instruction-tuned models cannot predict text outside their template at all."""
    frame = exam.answering(question)
    return frame if frame and not 0 < exam.model.trained_context < len(frame) + room else None


def _copy(exam: Exam, gap: int) -> float:
    def share(before: list[int], words: list[int]) -> float:
        with exam.lab.sequence(exam.reference.changed(context=len(before) + 256, batch=None, ubatch=32)) as sequence:
            return copied(sequence, before, words)

    def measure() -> float:
        # The gap is random words too: across prose, even a wrong RoPE base finds the only list there is.
        vocab = exam.model.vocab
        words = random_words(vocab, WORDS + gap, seed=1)
        question = _REPEAT + b"".join(map(vocab.bytes_of, words)).decode(errors="ignore")
        bare = share(prose_tokens(vocab, 8) + words, words[:WORDS])
        # Being asked makes copying easy enough to hide a wrong RoPE base, so only a model that needs it is asked.
        needed = bare < COPIES and (not gap or _needs_frame(exam))
        frame = _frame(exam, question, WORDS) if needed else None
        return max(bare, share(frame, words[:WORDS])) if frame else bare

    return exam.once(("copy", gap), measure)


class _Scored(NamedTuple):
    frame: list[int]
    tokens: list[int]
    logprobs: list[float]  # NaN where the logits are not finite
    bits: float  # per byte
    framed: bool


def _score(exam: Exam, frame: list[int], tokens: list[int], framed: bool) -> _Scored:
    ids = frame + tokens
    plain = exam.plain(context=len(frame) + 256, batch=None, ubatch=None)
    calls = [Step(0, frame[:-1], 0), *forcing.steps(ids[:-1], 32, len(frame) - 1)]
    logprobs = [float(row[ids[at + 1]]) for at, row in plain.logprobs(exam.lab, ids[:-1], calls)]
    size = sum(len(exam.model.vocab.bytes_of(token)) for token in tokens)
    return _Scored(frame, tokens, logprobs, -sum(logprobs) / math.log(2) / size, framed)


def _bare_prose(exam: Exam) -> _Scored:
    first, *tokens = prose_tokens(exam.model.vocab, 97)
    return exam.once("bare prose", lambda: _score(exam, [first], tokens, False))


def _prose(exam: Exam) -> _Scored:
    """Prose as the model's own answer. If that goes badly, it may be the template's fault, so it is also tried bare."""

    def measure() -> _Scored:
        if not (frame := _frame(exam, _WRITE, 98)):
            return _bare_prose(exam)
        first, *tokens = prose_tokens(exam.model.vocab, 97)
        framed = _score(exam, frame + [first] * (first != exam.model.vocab.bos), tokens, True)
        return (
            min(framed, _bare_prose(exam), key=lambda each: each.bits) if framed.bits > _MOST_BITS_PER_BYTE else framed
        )

    return exam.once("prose", measure)


def _needs_frame(exam: Exam) -> bool:
    return _bare_prose(exam).bits > _LOST_WITHOUT_FRAME * _prose(exam).bits


def finite(exam: Exam) -> Result:
    logprobs = _prose(exam).logprobs
    if bad := [at for at, value in enumerate(logprobs) if math.isnan(value)]:
        summary = f"The logits are not finite at {len(bad)} of {len(logprobs)} positions, first at {bad[0]}."
        return Result("fail", summary, {"first_position": bad[0]}, _FILE.format("weights"))
    return Result("pass", f"The logits are finite at {len(logprobs)} positions.", {"positions": len(logprobs)})


def prose(exam: Exam) -> Result:
    frame, tokens, logprobs, bits, framed = _prose(exam)
    if math.isnan(bits):
        return Result("skip", "The logits are not finite.")
    perplexity = figure(float(np.exp(-sum(logprobs) / len(logprobs))))
    evidence = {"bits_per_byte": figure(bits), "perplexity": perplexity, "framed": framed}
    where = ", as an answer in the model's template" * framed
    if bits <= _MOST_BITS_PER_BYTE:
        return Result("pass", f"Plain English costs {bits:.2f} bits per byte{where}.", evidence)
    # A model that is merely overconfident, or trained on other text, still finds words in order far likelier.
    shuffled = _score(exam, frame, random.Random(0).sample(tokens, len(tokens)), framed).bits
    evidence["bits_per_byte_shuffled"] = figure(shuffled)
    if bits < (1 - _ORDER_SAVES) * shuffled:
        summary = (
            f"Plain English costs {bits:.2f} bits per byte{where}, where about 1 is usual; shuffled, {shuffled:.2f}."
        )
        return Result("warn", summary, evidence, "The model does know the language, so this alone proves no fault.")
    summary = f"The model cannot predict plain English: {bits:.2f} bits per byte, where about 1 is usual."
    return Result("fail", summary, evidence, _FILE.format("weights or vocabulary order"))


def _judge(exam: Exam, gap: int, suspect: str) -> Result:
    share = _copy(exam, gap)
    summary = f"The model predicts {share:.0%} of {WORDS} random words repeated after a gap of {gap} tokens."
    evidence = {"copied": figure(share), "gap": gap}
    if share >= COPIES:
        return Result("pass", summary, evidence)
    model = exam.model
    if not model.attends or (gap and (model.recurrent or 0 < model.window < gap + WORDS)):
        advice = "Recurrent layers and short windows are weak at copying, so this proves nothing."
        return Result("warn", summary, evidence, advice)
    return Result("fail" if share < BROKEN else "warn", summary, evidence, _FILE.format(suspect))


def copy_short(exam: Exam) -> Result:
    return _judge(
        exam, 0, f"attention weights, such as Q and K left unpermuted, or {quoted(exam, 'attention.head', 'rope.')}"
    )


def copy_long(exam: Exam) -> Result:
    if 0 < exam.model.trained_context < _GAP + 2 * WORDS + 8:
        return Result("skip", f"The model was trained on only {exam.model.trained_context} tokens.")
    return _judge(
        exam,
        _GAP,
        f"RoPE base or scaling ({quoted(exam, 'rope.')})" if _copy(exam, 0) >= BROKEN else "attention weights",
    )


CHECKS = group("quality", finite, prose, copy_short, copy_long)
