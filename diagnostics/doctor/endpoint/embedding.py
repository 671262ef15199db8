"""Checks of a server's embeddings. A distance here is a cosine distance: one minus the cosine of two vectors."""

from itertools import cycle, islice

import numpy as np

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

_SPLIT_OR_REFUSE = (
    "The server should split a long input and pool the parts, or refuse it. `tokenglass embed --url` splits it."
)


def _embed_one(client: Client, text: str) -> list[float]:
    return client.embed([text])[0]


def _embed_alone(client: Client) -> list[list[float]]:
    """The vectors of the short texts, each from a request of its own."""
    try:
        return [_embed_one(client, text) for text in _TEXTS]
    except Refused as error:
        if error.status in _NOT_OFFERED or "support" in error.detail:
            raise Inconclusive(f"This model is not served for embeddings: {error}.") from None
        raise


def _distance(first: list[float], second: list[float]) -> float:
    """The distance between two vectors. It is 0 if either is zero, or if their sizes differ."""
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    if not norms or len(first) != len(second):
        return 0.0
    return float(1 - np.dot(first, second) / norms)


def batch(client: Client) -> Result:
    """Fails if unrelated texts get the same vector, or if a text's vector changes when it is sent with others."""
    alone = client.shared(_embed_alone)
    together = client.embed(_TEXTS)
    if _distance(alone[0], alone[1]) < _SAME:
        return Result("fail", "Unrelated texts get the same vector, or zeros.", advice="Check the server's pooling.")
    worst = max(_distance(first, second) for first, second in zip(alone, together, strict=True))
    cosine = 1 - worst
    if worst > _MOST_MOVED_BY_A_BATCH:
        summary = f"A text's vector changes when it is sent with others (cosine {cosine:.3f})."
        return Result("fail", summary, {"cosine": cosine}, "The server mixes or reorders the texts of a batch.")
    return Result("pass", "Texts get the same vectors alone and in a batch.", {"cosine": cosine})


def long_input(client: Client) -> Result:
    """Embeds a long text that should fit the context, and one that should not.

    Fails if an end of either is ignored without an error, or if the batch is too small for what the context holds.
    Warns if the first is refused by a server whose context is not known.
    """
    alone = client.shared(_embed_alone)
    if _distance(alone[0], alone[1]) < _SAME:
        raise Inconclusive("Even short texts get the same vector.")
    lengths = _lengths_to_try(client)
    for words in lengths:
        client.tell(f"{words} words")
        try:
            part = _ignored_part(client, words)
        except TooLong as error:
            return _judge_refusal(error, client.loaded.context, words=words, fitting_words=lengths[0])
        if part:
            summary = f"Changing the {part} of a text of {words} words leaves its vector as it was, with no error."
            return Result("fail", summary, {"words": words, "ignored": part}, _SPLIT_OR_REFUSE)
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


def _ignored_part(client: Client, word_count: int) -> str | None:
    """Which end of a text, "end" or "start", can be changed without moving its vector. None if neither can."""
    words = prompts.filler(word_count)
    part_size = max(1, word_count // _PARTS_OF_A_TEXT)
    other_words = list(islice(cycle(_OTHER_TOPIC.split()), part_size))
    changed_texts = {"end": words[:-part_size] + other_words, "start": other_words + words[part_size:]}

    vector = _embed_one(client, " ".join(words))
    for part, changed_words in changed_texts.items():
        changed_vector = _embed_one(client, " ".join(changed_words))
        if _distance(vector, changed_vector) < _SAME:
            return part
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
