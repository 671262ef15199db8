"""OpenAI's embeddings."""

from typing import Any

from tokenglass.configs import EngineError
from tokenglass.engine.remote.apis import chat_format
from tokenglass.engine.remote.apis.api import Record, Translate, records_in
from tokenglass.engine.remote.apis.embeddings import EmbeddingApi


class OpenAiEmbeddings(EmbeddingApi):
    name = "OpenAI's embeddings"
    path = r"/v\d\w*/embeddings"

    def recognises(self, record: Record) -> bool:
        rows = records_in(record.get("data"))
        return bool(rows) and "embedding" in rows[0]

    def is_envelope(self, record: Record) -> bool:
        return record.get("object") == "list"

    def translator(self) -> Translate:
        return _chunks

    def embeddings(self, response: Record) -> list[Any]:
        rows = records_in(response.get("data"))
        if all(isinstance(row.get("index"), int) for row in rows):
            rows.sort(key=lambda row: row["index"])
        return [row.get("embedding") for row in rows]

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


OPENAI_EMBEDDINGS = OpenAiEmbeddings()
