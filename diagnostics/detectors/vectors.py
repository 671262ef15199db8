"""Embeddings that cannot be right: zero, of another width, or the same for different texts."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenglass.diagnostics.detectors.findings import Finding

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NOT_A_LETTER_OR_DIGIT = re.compile(r"[\W_]+")
_RUN_WHY = "Run `tokenglass why`. Embed again whatever was stored from this server."
_CAUSES = {
    "zero": "The server did not fill it: the model has no pooling, or its computation failed.",
    "width": "The server ignores `dimensions`, or runs another model under the same name.",
    "same": "The server cut the texts to their shared start or reused a result, or its model knows none of the words.",
}


class Vector(NamedTuple):
    """What is kept of an embedding."""

    width: int
    is_zero: bool
    digest: bytes | None  # of its values; None if they are not finite
    wording: bytes | None  # a digest of its text; None if that is not known, or has no words


def summarised(vectors: Sequence["NDArray[Any] | None"], inputs: Sequence[Any]) -> list[Vector]:
    """Empty if any vector could not be read. Each of `inputs` is a text or a list of token ids."""
    import numpy as np

    texts = inputs if len(inputs) == len(vectors) else [None] * len(vectors)
    summaries = []
    for vector, text in zip(vectors, texts, strict=True):
        if vector is None:
            return []
        digest = _digest(vector.tobytes()) if np.isfinite(vector).all() else None
        is_blank = isinstance(text, str) and not text.strip()  # that may rightly have no direction
        summaries.append(Vector(len(vector), not vector.any() and not is_blank, digest, _wording(text)))
    return summaries


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _wording(text: Any) -> bytes | None:
    """Many tokenizers drop case, accents and spacing, and know no emoji. So texts differ only if their words do."""
    if text is None:
        return None
    if not isinstance(text, str):
        return _digest(str(text).encode(errors="replace"))
    words = _NOT_A_LETTER_OR_DIGIT.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _digest(words.encode(errors="replace")) if words else None


def bad_vector(flaw: str, message: str) -> Finding:
    """`flaw` is zero, width or same."""
    return Finding("bad_vector", 0, 0, message, _CAUSES[flaw], _RUN_WHY, flaw)


def bad_vectors(vectors: Sequence[Vector], dimensions: Any = None) -> Iterator[Finding]:
    """The findings in the vectors of one response. `dimensions` is the width that the request asked for, if any."""
    zeros = [number for number, vector in enumerate(vectors, 1) if vector.is_zero]
    if zeros:
        state = "all zeros" if vectors[zeros[0] - 1].width else "empty"
        yield bad_vector("zero", f"Vector {zeros[0]} is {state} ({len(zeros):,} of the {len(vectors):,} are).")

    widths = sorted({vector.width for vector in vectors})
    if len(widths) > 1:
        yield bad_vector("width", f"The vectors have both {widths[0]:,} and {widths[-1]:,} dimensions.")
    elif widths and type(dimensions) is int and 0 < dimensions != widths[0]:
        yield bad_vector("width", f"`dimensions` is {dimensions:,}, and the vectors have {widths[0]:,}.")

    first_with_digest: dict[bytes, int] = {}
    for index, vector in enumerate(vectors):
        if vector.is_zero or not vector.digest or not vector.wording:
            continue
        first = first_with_digest.setdefault(vector.digest, index)
        if vectors[first].wording != vector.wording:
            yield bad_vector("same", f"Texts {first + 1} and {index + 1} differ, and have the very same vector.")
            return
