"""Ollama's /api/generate: one prompt, which goes through the template unless it is raw."""

from typing import Any

from tokenglass.engine.remote.apis import ollama
from tokenglass.engine.remote.apis.api import Outgoing, Record, SendOptions
from tokenglass.engine.request import Request


class OllamaGenerate(ollama.OllamaApi):
    name = "Ollama's generate API"
    path = "/api/generate"
    turns_key = "prompt"
    system_key = "system"

    def settings(self, body: Record) -> dict[str, Any]:
        values = super().settings(body)
        if body.get("raw") or body.get("suffix"):
            values["raw"] = True
        return values

    def holds_whole_conversation(self, body: Record) -> bool:
        return not body.get("context")

    def question(self, model: str, text: str, tool: Record | None = None) -> Record:
        return {"model": model, "prompt": text}

    def text_message(self, text: str, body: Record) -> Record:
        return super().text_message(text, body) | {"images": body.get("images")}

    def recognises(self, record: Record) -> bool:
        return isinstance(record.get("response"), str)

    def outgoing(self, request: Request, options: SendOptions) -> Outgoing:
        """A request for a raw prompt."""
        text = "".join(message.content for message in request.with_system()) + request.prefix
        required = ollama.required_fields(request, options) | {"raw": True, "prompt": text}
        return Outgoing(self, "/api/generate", required, ollama.optional_fields(request.settings, options))


OLLAMA_GENERATE = OllamaGenerate()
