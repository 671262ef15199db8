"""Checks of /embeddings."""

import numpy as np

from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.probe import Inconclusive, Probe, Result
from tokenglass.engine.remote.errors import Refused, TooLong

_TEXTS = ["The cat sleeps on the sofa.", "Interest rates rose again in March.", "Boil the pasta for nine minutes."]
_OTHER_TOPIC = "stars and planets move through space while light from the sun falls on the moon"
_SAME = 1e-5  # cosine distance: above rounding, and far below what a sixth of a text changes
_CHUNK = "The server should split a long input and pool the parts, or refuse it. `tokenglass embed --url` splits it."


def short_vectors(probe: Probe) -> list[list[float]]:
    try:
        return [probe.embed([text])[0] for text in _TEXTS]
    except Refused as error:
        if error.status in (400, 404, 405, 422, 501) or "support" in error.detail:
            raise Inconclusive(f"This model is not served for embeddings: {error}.") from None
        raise


def _distance(first: list[float], second: list[float]) -> float:
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(1 - np.dot(first, second) / scale) if scale and len(first) == len(second) else 0.0


def batch(probe: Probe) -> Result:
    alone, together = probe.shared(short_vectors), probe.embed(_TEXTS)
    if _distance(alone[0], alone[1]) < _SAME:
        return Result("fail", "Unrelated texts get the same vector, or zeros.", advice="Check the server's pooling.")
    worst = max(_distance(*pair) for pair in zip(alone, together, strict=True))
    if worst > 0.02:
        summary = f"A text's vector changes when it is sent with others (cosine {1 - worst:.3f})."
        return Result("fail", summary, {"cosine": 1 - worst}, "The server mixes or reorders the texts of a batch.")
    return Result("pass", "Texts get the same vectors alone and in a batch.", {"cosine": 1 - worst})


def long_input(probe: Probe) -> Result:
    short = probe.shared(short_vectors)
    if _distance(short[0], short[1]) < _SAME:
        raise Inconclusive("Even short texts get the same vector.")
    context, most = probe.loaded.context, 640 if probe.quick else 1500
    tokens = probe.endpoint.count(" ".join(prompts.filler(200)), probe.settings)
    fitting = min(most, int(0.9 * context / ((tokens or 280) / 200))) if context else 300
    beyond = [context * 5 // 4] if context and context <= 8192 else [] if context else [2 * most]
    for words in (fitting, *beyond):
        probe.tell(f"{words} words")
        try:
            if part := _ignored(probe, words):
                summary = f"Changing the {part} of a text of {words} words leaves its vector as it was, with no error."
                return Result("fail", summary, {"words": words, "ignored": part}, _CHUNK)
        except TooLong as error:
            evidence = {"words": words, "context": context, "error": error.detail[:300]}
            if words == fitting if context else "batch" in error.detail.lower():
                fits = f", which fit the context of {context} tokens," if context else ""
                advice = "The batch is the limit, not the context: raise the server's micro-batch (-ub), or chunk."
                return Result("fail", f"{words} words{fits} cannot be embedded: {error}.", evidence, advice)
            if words == fitting:
                return Result("warn", f"{words} words cannot be embedded: {error}.", evidence, _CHUNK)
            summary = f"All of {fitting} words count towards the vector, and {words} are refused rather than cut."
            return Result("pass", summary, evidence)
    return Result("pass", f"Both ends of a text of {words} words count towards its vector.", {"words": words})


def _ignored(probe: Probe, words: int) -> str | None:
    text, part = prompts.filler(words), max(1, words // 6)
    other = (_OTHER_TOPIC.split() * part)[:part]
    vector = probe.embed([" ".join(text)])[0]
    for name, changed in (("end", text[:-part] + other), ("start", other + text[part:])):
        if _distance(vector, probe.embed([" ".join(changed)])[0]) < _SAME:
            return name
    return None
