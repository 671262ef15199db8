"""What the APIs for embeddings have in common. Read as a reply, a response has no text, and only its counts."""

import base64
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from tokenglass.engine.remote.apis.api import Api, Record

if TYPE_CHECKING:
    from numpy.typing import NDArray


class EmbeddingApi(Api):
    turns_key = "input"
    embeds = True

    def is_streamed(self, body: Record) -> bool:
        return False

    def settings(self, body: Record) -> dict[str, Any]:
        return {"raw": True}

    def body(self, model: str, texts: list[str]) -> Record:
        return {"model": model, "input": texts}

    def inputs(self, body: Record) -> list[Any]:
        """What a request wants a vector for. Each is a text, or a list of token ids."""
        given = body.get("input")
        if not given:
            return []
        is_one_input = not isinstance(given, list) or isinstance(given[0], int)
        return [given] if is_one_input else list(given)

    @abstractmethod
    def embeddings(self, response: Record) -> list[Any]:
        """The vectors of a response as it spells them, in the order of the inputs."""

    def vectors_in(self, response: Record) -> list["NDArray[Any] | None"]:
        """The vectors of a response, with None for one that cannot be read."""
        return [_vector(embedding) for embedding in self.embeddings(response)]

    def holds_non_finite(self, response: Record) -> bool:
        import numpy as np

        return any(vector is not None and not np.isfinite(vector).all() for vector in self.vectors_in(response))


def _vector(embedding: Any) -> "NDArray[Any] | None":
    """A list of numbers, in which null stands for NaN; or the base64 of float32 values."""
    import numpy as np

    try:
        if isinstance(embedding, str):
            return np.frombuffer(base64.b64decode(embedding), np.float32)
        vector = np.array(embedding, float)
    except (ValueError, TypeError, OverflowError):
        return None
    return vector if vector.ndim == 1 else None
