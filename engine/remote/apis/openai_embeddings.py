"""OpenAI's embeddings. Read as a reply, a response has no text: only its counts, and whether its vectors are finite."""

import base64
from typing import Any

from tokenglass.configs import EngineError
from tokenglass.engine.remote.apis import chat_format
from tokenglass.engine.remote.apis.api import Api, Record, Translate, records_in


class OpenAiEmbeddings(Api):
    path = r"/v\d\w*/embeddings"
    turns_key = "input"
    embeds = True

    def settings(self, body: Record) -> dict[str, Any]:
        return {"raw": True}

    def body(self, model: str, texts: list[str]) -> Record:
        return {"model": model, "input": texts}

    def recognises(self, record: Record) -> bool:
        rows = records_in(record.get("data"))
        return bool(rows) and "embedding" in rows[0]

    def is_envelope(self, record: Record) -> bool:
        return record.get("object") == "list"

    def translator(self) -> Translate:
        return _chunks

    def holds_non_finite(self, response: Record) -> bool:
        return not all(_is_finite(row.get("embedding")) for row in records_in(response.get("data")))

    def vectors(self, response: Record, count: int) -> tuple[list[list[float]], int | None]:
        """The vectors for `count` texts, in the order of the texts, and the tokens that the server says it read."""
        from tokenglass.engine.remote.schemas import EmbeddingList  # pydantic is slow to import

        embeddings = EmbeddingList.model_validate(response)
        vectors = [row.embedding for row in sorted(embeddings.data, key=lambda row: row.index)]
        if len(vectors) != count:
            raise EngineError(f"the server returned {len(vectors)} embeddings for {count} texts")
        if any(not vector or len(vector) != len(vectors[0]) for vector in vectors):
            raise EngineError("the server returned embeddings that are not equally long lists of finite numbers")
        return vectors, embeddings.usage.prompt_tokens or None


def _chunks(record: Record) -> list[Record]:
    return [chat_format.chunk(finish_reason="stop") | {"usage": record.get("usage")}]


def _is_finite(embedding: Any) -> bool:
    """Whether a vector is finite, be it a list of numbers or the base64 of its float32 values."""
    import numpy as np

    try:
        if isinstance(embedding, str):
            vector = np.frombuffer(base64.b64decode(embedding), np.float32).astype(float)
        else:
            vector = np.array(embedding, float)
    except (ValueError, TypeError, OverflowError):  # what cannot be read is no evidence
        return True
    return bool(np.isfinite(vector).all())


OPENAI_EMBEDDINGS = OpenAiEmbeddings()
