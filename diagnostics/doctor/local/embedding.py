"""Checks of the vectors that `embed` makes. They need no reference: each compares the model with itself.

A distance here is a cosine distance: one minus the cosine of two vectors.
"""

import functools
from collections.abc import Sequence
from itertools import combinations, cycle, islice

import numpy as np

from tokenglass.diagnostics.doctor.local.exam import CheckFunction, Exam
from tokenglass.diagnostics.doctor.result import Inconclusive, Result, group
from tokenglass.engine.embedding import Options, Report, job
from tokenglass.engine.embedding.layout import unsuited, usual_window
from tokenglass.engine.embedding.results import Vectors

_TEXTS = (
    "Volcanoes erupt when magma rises.",
    "def add(a, b): return a + b",
    "Café prices rose in 東京",
    "My cat sleeps",
)
_TAILS = (" She paid the bank in gold.", " Green frogs jump over water.")
_FILLER = "the old man went to the sea with a small boat and came back home at night when it was cold"

_SAME = 1e-6  # float32 rounding stays under this distance
_UNMOVED = 1e-9  # a long head dilutes a tail, so only next to no change proves that the tail was dropped
# A batch's shape changes rounding, more so with quantised weights, but far less than another text does. So it may move
# a vector by a share of the distance between unrelated texts, within these bounds.
_BATCH_SHARE_OF_SPREAD = 0.25
_LEAST_BATCH_LIMIT = 0.005
_GREATEST_BATCH_LIMIT = 0.05
_MOST_MOVED_BY_A_WORD = 0.2  # under mean pooling

# Tokens in a chunk. A chat model is far slower than an encoder, so its chunks are shorter.
_ENCODER_CHUNK = 512
_QUICK_ENCODER_CHUNK = 128
_CHAT_MODEL_CHUNK = 48
_QUICK_CHAT_MODEL_CHUNK = 16

_SUSPECT_THE_BACKEND = (
    "Try -fa off and -ngl 0: if either cures it, that part of the backend is at fault. If not, convert again."
)


def _chunk_size(exam: Exam) -> int:
    model = exam.lab.model(exam.settings)
    if model.generates:
        size = _QUICK_CHAT_MODEL_CHUNK if exam.quick else _CHAT_MODEL_CHUNK
    else:
        size = _QUICK_ENCODER_CHUNK if exam.quick else _ENCODER_CHUNK
    return min(size, usual_window(model))


def _embed(exam: Exam, texts: Sequence[str]) -> Report:
    """Embed texts in a context where one chunk fills one batch."""
    size = _chunk_size(exam)
    settings = exam.settings.changed(context=size, batch=size, ubatch=size)
    return job.embed(exam.lab, settings, Options(), texts)


def _embed_alone(exam: Exam) -> Report:
    """Embed the sample texts, each in a batch of its own."""

    def measure() -> Report:
        reports = [_embed(exam, [text]) for text in _TEXTS]
        documents = [report.documents[0] for report in reports]
        return Report(reports[0].layout, Options(), documents)

    return exam.once("embedding.alone", measure)


def _require_vectors(report: Report) -> None:
    """Raise Inconclusive if a text could not be embedded."""
    for document in report.documents:
        if document.error:
            raise Inconclusive(f"a text {document.error}")


def _vectors(report: Report) -> list[Vectors]:
    _require_vectors(report)
    return [document.vector for document in report.documents if document.vector is not None]


def _distance(one: Vectors, other: Vectors) -> float:
    """The distance between two unit vectors, in a form that rounding does not swamp."""
    return float(np.sum(np.square(one - other, dtype=np.float64)) / 2)


def _spread(exam: Exam) -> float:
    """The least distance between two of the sample texts, which are unrelated."""
    vectors = _vectors(_embed_alone(exam))
    return min(_distance(one, other) for one, other in combinations(vectors, 2))


def _token_count(exam: Exam, text: str, *, add_special: bool) -> int:
    vocab = exam.lab.model(exam.settings).vocab
    return len(vocab.encode(text, add_special=add_special))


def _filler(exam: Exam, tokens: int) -> str:
    """As many plain words as fit in this many tokens, special tokens included."""
    vocab = exam.lab.model(exam.settings).vocab
    words = list(islice(cycle(_FILLER.split()), tokens))
    while len(words) > 1 and len(vocab.encode(" ".join(words), add_special=True)) > tokens:
        words.pop()
    return " ".join(words)


def _skip_if_all_alike(exam: Exam) -> Result | None:
    """The result of a check that compares vectors, if unrelated texts get the same one. Otherwise None."""
    if _spread(exam) < _SAME:
        return Result("skip", "Unrelated texts get the same vector; see embedding.distinct.")
    return None


def _needs_vectors(check: CheckFunction) -> CheckFunction:
    """Make a check skip where there are no vectors at all, and fail where only its own texts have none."""

    @functools.wraps(check)
    def run(exam: Exam) -> Result:
        reason = unsuited(exam.lab.model(exam.settings))
        if reason:
            return Result("skip", f"{reason}.")
        try:
            return check(exam)
        except Inconclusive as error:
            if all(document.vector is not None for document in _embed_alone(exam).documents):
                return Result("fail", f"Short texts embed alone, but here {error}.", advice=_SUSPECT_THE_BACKEND)
            return Result("skip", f"There is nothing to compare: {error}.")

    return run


@_needs_vectors
def finite(exam: Exam) -> Result:
    """Embeds short texts, each alone. Fails if a vector is NaN, infinite or zero."""
    report = _embed_alone(exam)
    norms: list[float | None] = []
    for document in report.documents:
        norms += [chunk.norm for chunk in document.chunks]
    evidence = {"pooling": report.layout.pooling, "norms": norms}
    bad_norms = [norm for norm in norms if not norm]
    if bad_norms:
        advice = "If the weights checks pass, the backend overflowed: try -fa off, -ngl 0 or another quantisation."
        return Result("fail", f"{len(bad_norms)} of {len(norms)} vectors are NaN, infinite or zero.", evidence, advice)
    _require_vectors(report)
    return Result("pass", f"{len(norms)} texts gave finite vectors that are not zero.", evidence)


@_needs_vectors
def batched(exam: Exam) -> Result:
    """Embeds the texts together, in reverse order. Fails if that moves a vector further than rounding can."""
    skipped = _skip_if_all_alike(exam)
    if skipped:
        return skipped
    alone = _vectors(_embed_alone(exam))
    report = _embed(exam, _TEXTS[::-1])
    together = _vectors(report)[::-1]
    worst = max(map(_distance, alone, together))

    limit = _BATCH_SHARE_OF_SPREAD * _spread(exam)
    limit = min(max(limit, _LEAST_BATCH_LIMIT), _GREATEST_BATCH_LIMIT)
    most_in_a_batch = max(batch.chunks for batch in report.batches)
    evidence = {"cosine_distance": worst, "limit": limit, "most_in_a_batch": most_in_a_batch}
    if worst > limit:
        summary = f"A text's vector depends on the texts beside or before it: the cosine falls to {1 - worst:.3f}."
        return Result("fail", summary, evidence, _SUSPECT_THE_BACKEND)
    how = "in a shared batch" if most_in_a_batch > 1 else "again in another order"
    return Result("pass", f"Texts {how} match the same texts alone, to a cosine of {1 - worst:.5f}.", evidence)


@_needs_vectors
def distinct(exam: Exam) -> Result:
    """Fails if two unrelated texts get the same vector."""
    spread = _spread(exam)
    evidence = {"least_cosine_distance": spread, "limit": _SAME}
    if spread < _SAME:
        advice = "The weights or the tokenizer lose the text, or the pooling does not suit the model: try --pooling."
        return Result("fail", "Unrelated texts get the same vector.", evidence, advice)
    return Result("pass", f"Unrelated texts get different vectors: the closest cosine is {1 - spread:.4f}.", evidence)


@_needs_vectors
def tail(exam: Exam) -> Result:
    """Fails if changing the end of a text does not change its vector.

    It tries a full chunk, whose end a runtime could cut, and a longer text, whose end chunking could.
    """
    skipped = _skip_if_all_alike(exam)
    if skipped:
        return skipped
    size = _chunk_size(exam)
    tail_tokens = max(_token_count(exam, ending, add_special=False) for ending in _TAILS)
    room_before_tail = max(0, size - tail_tokens)  # in a vocabulary of bytes, a tail alone can fill a small chunk
    head_tokens = {"a full chunk": room_before_tail, "a text of two chunks": size}
    distances = {}
    for case, tokens in head_tokens.items():
        head = _filler(exam, tokens)
        one, other = _vectors(_embed(exam, [head + ending for ending in _TAILS]))
        distances[case] = _distance(one, other)

    evidence = {"chunk_tokens": size, "cosine_distances": distances}
    for case, distance in distances.items():
        if distance < _UNMOVED:
            summary = f"Changing the end of {case} does not change its vector."
            return Result("fail", summary, evidence, _SUSPECT_THE_BACKEND)
    return Result("pass", f"The end of a text changes its vector, within and beyond {size} tokens.", evidence)


@_needs_vectors
def lengths(exam: Exam) -> Result:
    """Embeds texts a token shorter than the batch, as long, and a token longer.

    Fails if one has no vector or, under mean pooling, if the word that fills the batch moves the vector far.
    """
    skipped = _skip_if_all_alike(exam)
    if skipped:
        return skipped
    size = _chunk_size(exam)
    texts = [_filler(exam, tokens) for tokens in (size - 1, size, size + 1)]
    report = _embed(exam, texts)
    counts = [_token_count(exam, text, add_special=True) for text in texts]
    evidence = {"batch": size, "tokens": counts, "chunks": [len(document.chunks) for document in report.documents]}
    for count, document in zip(counts, report.documents, strict=True):
        if document.error:
            return Result("fail", f"A text of {count} tokens {document.error}.", evidence, _SUSPECT_THE_BACKEND)

    shorter, full, *_ = _vectors(report)
    distance = _distance(shorter, full)
    evidence["cosine_distance"] = distance
    # Under any other pooling one position makes the vector, and a word can rightly move it far.
    if report.layout.pooling == "mean" and distance > _MOST_MOVED_BY_A_WORD:
        summary = f"One more word, filling the batch of {size}, takes the cosine to {1 - distance:.3f}."
        return Result("fail", summary, evidence, _SUSPECT_THE_BACKEND)
    return Result("pass", f"Texts of {counts[0]} to {counts[-1]} tokens embed with a batch of {size}.", evidence)


FUNCTIONS = group("embedding", finite, batched, distinct, tail, lengths)
