"""The rules of OpenAI's and Ollama's embeddings. Whether the vectors are any good is for `detectors/vectors.py`."""

from tokenglass.diagnostics.detectors.protocol.frames import Frame
from tokenglass.diagnostics.detectors.protocol.review import FORBIDDEN, Review, shown
from tokenglass.engine.remote.apis.api import records_in
from tokenglass.engine.remote.apis.embeddings import EmbeddingApi

_MISMATCH = "A client pairs texts with the wrong vectors."


def check_openai(review: Review) -> None:
    (frame,) = review.frames
    if not review.expect(frame, "data", frame.record.get("data"), list):
        return
    _check_vectors(review, frame, "data")
    indexes = [row.get("index") for row in records_in(frame.record["data"])]
    are_numbers = all(review.expect(frame, "data[].index", index, int, tolerated=True) for index in indexes)
    if are_numbers and set(indexes) != set(range(len(indexes))):
        review.flag(frame, "data[].index", f"runs {shown(indexes)}, and must name each input once", _MISMATCH)
    usage = frame.record.get("usage")
    if review.expect(frame, "usage", usage, dict, tolerated=True):
        prompt = ("usage.prompt_tokens", frame.record["usage"].get("prompt_tokens"))
        review.check_counts(frame, prompt, ("usage.completion_tokens", 0))


def check_ollama(review: Review) -> None:
    (frame,) = review.frames
    field = "embedding" if "embedding" in frame.record else "embeddings"
    if review.expect(frame, field, frame.record.get(field), list):
        _check_vectors(review, frame, field)


def _check_vectors(review: Review, frame: Frame, field: str) -> None:
    api = review.api
    assert isinstance(api, EmbeddingApi)
    vectors = api.vectors_in(frame.record)
    if any(vector is None for vector in vectors):
        review.flag(frame, field, "has a vector that is neither a list of numbers nor their base64", FORBIDDEN)
    inputs = api.inputs(review.request or {})
    if inputs and len(inputs) != len(vectors):
        review.flag(frame, field, f"has {len(vectors)} vectors for {len(inputs)} inputs", _MISMATCH)
