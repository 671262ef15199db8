"""Checks of a server's embeddings. A distance here is a cosine distance: one minus the cosine of two vectors."""

from dataclasses import replace
from itertools import combinations, cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.engine.remote.errors import Refused, TooLong

_TEXTS = ["The cat sleeps on the sofa.", "Interest rates rose again in March.", "Boil the pasta for nine minutes."]
_OTHER_TOPIC = "stars and planets move through space while light from the sun falls on the moon"
_NOT_OFFERED = (400, 404, 405, 422, 501)  # HTTP statuses

_PARTS_OF_A_TEXT = 6  # the first or the last of this many is changed
_SAME = 1e-5  # a distance above rounding, and far below what changing such a part causes
_MOST_MOVED_BY_A_BATCH = 0.02

# The length of a text that should fit
_MOST_WORDS = 1500
_QUICK_MOST_WORDS = 640
_WORDS_FOR_UNKNOWN_CONTEXT = 300
_SHARE_OF_CONTEXT_USED = 0.9
_COUNTED_WORDS = 200  # the server counts this much filler, to give its tokens per word
_GUESSED_TOKENS = 280  # of that filler, if it cannot
_LARGEST_CONTEXT_OVERFILLED = 8192  # tokens

_CHECK_THE_POOLING = "Check the server's pooling, and the model's file with `tokenglass doctor -m FILE`."
_SPLIT_OR_REFUSE = (
    "The server should split a long input and pool the parts, or refuse it. `tokenglass embed --url` splits it."
)


class _Embedded(NamedTuple):
    """A text's vector, and the command that asks for it again."""

    vector: list[float]
    curl: str


def _embed_one(client: Client, text: str) -> _Embedded:
    [vector] = client.embed([text])
    return _Embedded(vector, client.sent[-1])


def _embed_alone(client: Client) -> list[_Embedded]:
    """The vectors of the short texts, each from a request of its own."""
    try:
        return [_embed_one(client, text) for text in _TEXTS]
    except Refused as error:
        if error.status in _NOT_OFFERED or "support" in error.detail:
            raise Inconclusive(f"This model is not served for embeddings: {error}.") from None
        raise


def _flaw(vector: list[float], usual_size: int) -> str | None:
    """What is wrong with a vector, in words that follow "a vector". The endpoint refuses one that is not finite."""
    if len(vector) != usual_size:
        return f"of {len(vector)} values, where another has {usual_size}"
    if not any(vector):
        return "of zeros"
    if len(vector) > 1 and len(set(vector)) == 1:
        return "whose values are all the same"
    return None


def _distance(first: list[float], second: list[float]) -> float:
    """The distance between two vectors that have no flaw."""
    return float(1 - np.dot(_unit(first), _unit(second)))


def _unit(vector: list[float]) -> NDArray[np.float64]:
    scaled: NDArray[np.float64] = np.array(vector) / max(map(abs, vector))  # so that no square overflows or vanishes
    return scaled / float(np.linalg.norm(scaled))


def _fault_of_short_texts(client: Client) -> Result | None:
    """The failure if a short text by itself gets a vector with a flaw, or the vector of an unrelated text."""
    alone = client.shared(_embed_alone)
    for embedded in alone:
        flaw = _flaw(embedded.vector, len(alone[0].vector))
        if flaw:
            return Result("fail", f"A short text gets a vector {flaw}.", {}, _CHECK_THE_POOLING, embedded.curl)
    for first, second in combinations(alone, 2):
        if _distance(first.vector, second.vector) < _SAME:
            reproduce = f"{first.curl}\n{second.curl}"
            return Result("fail", "Unrelated texts get the same vector.", {}, _CHECK_THE_POOLING, reproduce)
    return None


def batch(client: Client) -> Result:
    """Fails if a vector is zero, constant or that of an unrelated text, or changes in a batch."""
    fault = _fault_of_short_texts(client)
    if fault:
        return fault
    alone = client.shared(_embed_alone)
    together = client.embed(_TEXTS)
    batch_curl = client.sent[-1]
    for vector in together:
        flaw = _flaw(vector, len(alone[0].vector))
        if flaw:
            advice = "Send one text in each request until the server is mended."
            return Result("fail", f"A text that is sent with others gets a vector {flaw}.", {}, advice, batch_curl)

    distances = [_distance(embedded.vector, vector) for embedded, vector in zip(alone, together, strict=True)]
    worst = max(distances)
    cosine = 1 - worst
    if worst > _MOST_MOVED_BY_A_BATCH:
        summary = f"A text's vector changes when it is sent with others (cosine {cosine:.3f})."
        advice = "The server mixes or reorders the texts of a batch."
        most_moved = alone[distances.index(worst)]
        return Result("fail", summary, {"cosine": cosine}, advice, f"{most_moved.curl}\n{batch_curl}")
    return Result("pass", "Texts get the same vectors alone and in a batch.", {"cosine": cosine})


def long_input(client: Client) -> Result:
    """Embeds a long text that should fit the context, and one that should not.

    Fails if an end of either is ignored without an error, or if the batch is too small for what the context holds.
    Warns if the first is refused by a server whose context is not known.
    """
    if _fault_of_short_texts(client):
        raise Inconclusive("Even short texts get no usable vectors.")
    lengths = _lengths_to_try(client)
    for words in lengths:
        client.tell(f"{words} words")
        try:
            fault = _fault_of_long_text(client, words)
        except TooLong as error:
            result = _judge_refusal(error, client.loaded.context, words=words, fitting_words=lengths[0])
            return replace(result, reproduce=client.last_failed)
        if fault:
            return fault
    longest = lengths[-1]
    return Result("pass", f"Both ends of a text of {longest} words count towards its vector.", {"words": longest})


def _lengths_to_try(client: Client) -> list[int]:
    """In words: a length that should fit the context and, unless that is very large, one that should not."""
    context = client.loaded.context
    most_words = _QUICK_MOST_WORDS if client.quick else _MOST_WORDS
    tokens = client.endpoint.count(" ".join(prompts.filler(_COUNTED_WORDS)), client.settings)
    if not context:
        return [_WORDS_FOR_UNKNOWN_CONTEXT, 2 * most_words]
    tokens_per_word = (tokens or _GUESSED_TOKENS) / _COUNTED_WORDS
    fitting_words = min(most_words, int(_SHARE_OF_CONTEXT_USED * context / tokens_per_word))
    if context > _LARGEST_CONTEXT_OVERFILLED:
        return [fitting_words]
    return [fitting_words, context + context // 4]


def _fault_of_long_text(client: Client, word_count: int) -> Result | None:
    """The failure if a text's vector has a flaw, or stays as it was when the text's end or start is changed."""
    words = prompts.filler(word_count)
    part_size = max(1, word_count // _PARTS_OF_A_TEXT)
    other_words = list(islice(cycle(_OTHER_TOPIC.split()), part_size))
    changed_texts = {"end": words[:-part_size] + other_words, "start": other_words + words[part_size:]}

    unchanged = _embed_one(client, " ".join(words))
    usual_size = len(client.shared(_embed_alone)[0].vector)
    for part, changed_words in changed_texts.items():
        changed = _embed_one(client, " ".join(changed_words))
        for embedded in (unchanged, changed):
            flaw = _flaw(embedded.vector, usual_size)
            if flaw:
                summary = f"A text of {word_count} words gets a vector {flaw}, with no error."
                return Result("fail", summary, {"words": word_count}, _SPLIT_OR_REFUSE, embedded.curl)
        if _distance(unchanged.vector, changed.vector) < _SAME:
            summary = f"Changing the {part} of a text of {word_count} words leaves its vector as it was, with no error."
            evidence = {"words": word_count, "ignored": part}
            return Result("fail", summary, evidence, _SPLIT_OR_REFUSE, f"{unchanged.curl}\n{changed.curl}")
    return None


def _judge_refusal(error: TooLong, context: int | None, *, words: int, fitting_words: int) -> Result:
    """The result for a text that was refused as too long. That is right only for one beyond the context."""
    evidence = {"words": words, "context": context, "error": error.detail[:300]}
    raise_the_batch = "The batch is the limit, not the context: raise the server's micro-batch (-ub), or chunk."
    should_fit = words == fitting_words
    if context and should_fit:
        summary = f"{words} words, which fit the context of {context} tokens, cannot be embedded: {error}."
        return Result("fail", summary, evidence, raise_the_batch)
    if not context and "batch" in error.detail.lower():
        return Result("fail", f"{words} words cannot be embedded: {error}.", evidence, raise_the_batch)
    if should_fit:
        return Result("warn", f"{words} words cannot be embedded: {error}.", evidence, _SPLIT_OR_REFUSE)
    summary = f"All of {fitting_words} words count towards the vector, and {words} are refused rather than cut."
    return Result("pass", summary, evidence)
