"""Checks of the embedding path. They need no reference: each compares the model with itself."""

from collections.abc import Callable, Sequence
from itertools import combinations, cycle, islice

import numpy as np

from tokenglass.configs import Settings
from tokenglass.diagnostics.doctor.local.exam import Check, Exam, Inconclusive, Result, group
from tokenglass.engine.embedding import Options, Report, job, sizing
from tokenglass.engine.embedding.results import Vectors

TEXTS = "Volcanoes erupt when magma rises.", "def add(a, b): return a + b", "Café prices rose in 東京", "My cat sleeps"
TAILS = (" She paid the bank in gold.", " Green frogs jump over water.")
_WORDS = "the old man went to the sea with a small boat and came back home at night when it was cold".split()  # noqa: SIM905
SAME = 1e-6  # cosine distance: float32 rounding stays under this
UNMOVED = 1e-9  # a long head dilutes a tail, so only next to no change proves that it was dropped
_RUNTIME = "Try -fa off and -ngl 0: if either cures it, that part of the backend is at fault. If not, convert again."


def _settings(exam: Exam) -> Settings:
    """One chunk fills one batch. A chat model is far slower than an encoder, so its probes are shorter."""
    model = exam.lab.model(exam.settings)
    most = (16 if exam.quick else 48) if model.generates else (128 if exam.quick else 512)
    size = min(most, sizing.usual_window(model))
    return exam.settings.changed(context=size, batch=size, ubatch=size)


def _run(exam: Exam, texts: Sequence[str]) -> Report:
    return job.embed(exam.lab, _settings(exam), Options(), texts)


def _vectors(report: Report) -> list[Vectors]:
    if broken := next((document for document in report.documents if document.error), None):
        raise Inconclusive(f"a text {broken.error}")
    return [document.vector for document in report.documents if document.vector is not None]


def _alone(exam: Exam) -> Report:
    """TEXTS, each in a batch of its own."""

    def measure() -> Report:
        reports = [_run(exam, [text]) for text in TEXTS]
        return Report(reports[0].layout, Options(), [report.documents[0] for report in reports])

    return exam.once("embedding.alone", measure)


def _distance(one: Vectors, other: Vectors) -> float:
    """One minus the cosine of two unit vectors, in a form that rounding does not swamp."""
    return float(np.sum(np.square(one - other, dtype=np.float64)) / 2)


def _spread(exam: Exam) -> float:
    return min(_distance(*pair) for pair in combinations(_vectors(_alone(exam)), 2))


def _filler(exam: Exam, tokens: int) -> str:
    """The most plain words that take no more than `tokens`, special tokens included."""
    encode = exam.lab.model(exam.settings).vocab.encode
    words = list(islice(cycle(_WORDS), tokens))
    while len(words) > 1 and len(encode(" ".join(words), add_special=True)) > tokens:
        words.pop()
    return " ".join(words)


def finite(exam: Exam) -> Result:
    report = _alone(exam)
    norms = [chunk.norm for document in report.documents for chunk in document.chunks]
    evidence = {"pooling": report.layout.pooling, "norms": norms}
    if broken := sum(not norm for norm in norms):
        advice = "If the weights checks pass, the backend overflowed: try -fa off, -ngl 0 or another quantisation."
        return Result("fail", f"{broken} of {len(norms)} vectors are NaN, infinite or zero.", evidence, advice)
    _vectors(report)
    return Result("pass", f"{len(norms)} texts gave finite vectors that are not zero.", evidence)


def batched(exam: Exam) -> Result:
    alone, report = _vectors(_alone(exam)), _run(exam, TEXTS[::-1])
    worst = max(map(_distance, alone, _vectors(report)[::-1]))
    # A batch's shape changes rounding, more so with quantised weights, but far less than another text does.
    limit, shared = min(max(_spread(exam) / 4, 0.005), 0.05), max(batch.chunks for batch in report.batches)
    evidence = {"cosine_distance": worst, "limit": limit, "most_in_a_batch": shared}
    if worst > limit:
        summary = f"A text's vector depends on the texts beside or before it: the cosine falls to {1 - worst:.3f}."
        return Result("fail", summary, evidence, _RUNTIME)
    how = "in a shared batch" if shared > 1 else "again in another order"
    return Result("pass", f"Texts {how} match the same texts alone, to a cosine of {1 - worst:.5f}.", evidence)


def distinct(exam: Exam) -> Result:
    evidence = {"least_cosine_distance": (spread := _spread(exam)), "limit": SAME}
    if spread < SAME:
        advice = "The weights or the tokenizer lose the text, or the pooling does not suit the model: try --pooling."
        return Result("fail", "Unrelated texts get the same vector.", evidence, advice)
    return Result("pass", f"Unrelated texts get different vectors: the closest cosine is {1 - spread:.4f}.", evidence)


def tail(exam: Exam) -> Result:
    """Changes the end of a full chunk, which a runtime could cut, and of a longer text, which chunking could."""
    if _spread(exam) < SAME:
        return Result("skip", "Every text gets the same vector; see embedding.distinct.")
    size, encode = _settings(exam).context or 0, exam.lab.model(exam.settings).vocab.encode
    heads = {"a full chunk": size - max(len(encode(end)) for end in TAILS), "a text of two chunks": size}
    moved = {
        where: _distance(*_vectors(_run(exam, [_filler(exam, tokens) + end for end in TAILS])))
        for where, tokens in heads.items()
    }
    evidence = {"chunk_tokens": size, "cosine_distances": moved}
    if lost := [where for where, distance in moved.items() if distance < UNMOVED]:
        return Result("fail", f"Changing the end of {lost[0]} does not change its vector.", evidence, _RUNTIME)
    return Result("pass", f"The end of a text changes its vector, within and beyond {size} tokens.", evidence)


def lengths(exam: Exam) -> Result:
    _vectors(_alone(exam))
    size = _settings(exam).context or 0
    report = _run(exam, texts := [_filler(exam, size + more) for more in (-1, 0, 1)])
    counts = [len(exam.lab.model(exam.settings).vocab.encode(text, add_special=True)) for text in texts]
    evidence = {"batch": size, "tokens": counts, "chunks": [len(document.chunks) for document in report.documents]}
    for count, document in zip(counts, report.documents, strict=True):
        if document.error:
            return Result("fail", f"A text of {count} tokens {document.error}.", evidence, _RUNTIME)
    step = _distance(*_vectors(report)[:2])
    # Under any other pooling one position makes the vector, and a word can rightly move it far.
    if report.layout.pooling == "mean" and step > 0.2:
        summary = f"One more word, filling the batch of {size}, takes the cosine to {1 - step:.3f}."
        return Result("fail", summary, {**evidence, "cosine_distance": step}, _RUNTIME)
    summary = f"Texts of {counts[0]} to {counts[-1]} tokens embed with a batch of {size}."
    return Result("pass", summary, {**evidence, "cosine_distance": step})


def _guarded(check: Callable[[Exam], Result]) -> Check:
    def guard(exam: Exam) -> Result:
        if reason := sizing.unsuited(exam.lab.model(exam.settings)):
            return Result("skip", f"{reason}.")
        try:
            return check(exam)
        except Inconclusive as error:
            if all(document.vector is not None for document in _alone(exam).documents):
                return Result("fail", f"Short texts embed alone, but here {error}.", advice=_RUNTIME)
            return Result("skip", f"There is nothing to compare: {error}.")

    return guard


CHECKS = {name: _guarded(check) for name, check in group("embedding", finite, batched, distinct, tail, lengths).items()}
