"""Ollama's /api/embed, and the older /api/embeddings, which takes one `prompt` and gives one `embedding`."""

from typing import Any

from tokenglass.engine.remote.apis import chat_format
from tokenglass.engine.remote.apis.api import Record, Translate
from tokenglass.engine.remote.apis.embeddings import EmbeddingApi


class OllamaEmbed(EmbeddingApi):
    name = "Ollama's embeddings"
    path = "/api/embed(dings)?"

    def asks_for_reply(self, body: Record) -> bool:
        return bool(self.inputs(body))

    def inputs(self, body: Record) -> list[Any]:
        return super().inputs({"input": body.get("input") or body.get("prompt")})

    def messages(self, body: Record) -> list[Record]:
        return super().messages({"input": self.inputs(body)})

    def recognises(self, record: Record) -> bool:
        return isinstance(record.get("embeddings"), list)

    def is_envelope(self, record: Record) -> bool:
        return "model" in record

    def translator(self) -> Translate:
        return _chunks

    def embeddings(self, response: Record) -> list[Any]:
        if "embedding" in response:
            return [response["embedding"]]
        embeddings = response.get("embeddings")
        return embeddings if isinstance(embeddings, list) else []


def _chunks(record: Record) -> list[Record]:
    return [chat_format.chunk(finish_reason="stop") | chat_format.usage(record.get("prompt_eval_count"), None)]


OLLAMA_EMBED = OllamaEmbed()
