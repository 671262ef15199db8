"""Ollama's own API, which has what its OpenAI one lacks: raw prompts, the context size, and most samplers."""

import json
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine import structured
from tokenglass.engine.request import Message, Request
from tokenglass.engine.text.parser import ToolResult, split

FIELDS = {name: name for name in ("top_k", "min_p", "repeat_penalty", "repeat_last_n")}
FIELDS |= {"typical": "typical_p", "thinking": "think"}
LOADING = {"context": "num_ctx", "threads": "num_thread", "batch": "num_batch"}  # a change loads the model again
_STANDARD = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def _images(messages: list[Message]) -> dict[str, Any]:
    images = [image.url().partition(",")[2] for message in messages for image in message.images]
    return {"images": images} if images else {}


def _message(message: Message, names: dict[str, str]) -> dict[str, Any]:
    thought, answer, _ = split(message.parts)
    record = {"role": message.role, "content": answer, "thinking": thought, **_images([message])}
    record["tool_calls"] = [
        {"id": c.id, "function": {"name": c.name, "arguments": c.values or {}}} for c in message.calls
    ]
    for part in message.parts[:1]:
        if isinstance(part, ToolResult):
            record |= {"tool_call_id": part.id, "tool_name": part.name or names.get(part.id)}
    return {key: value for key, value in record.items() if value or key == "content"}


def body(request: Request, seed: int, stream: bool) -> tuple[str, dict[str, Any]]:
    """The path and the fields that are not to be left out."""
    settings, messages = request.settings, request.with_system()
    options = {name: getattr(settings, name) for name in _STANDARD} | {"seed": seed, "num_predict": settings.max_tokens}
    options |= {key: getattr(settings, name) for name, key in FIELDS.items() if name != "thinking"}
    options |= {key: value for name, key in {**LOADING, "stop": "stop"}.items() if (value := getattr(settings, name))}
    found: dict[str, Any] = {"stream": stream, "options": options}
    if settings.json_schema:
        found["format"] = json.loads(settings.json_schema)
    if request.prompt_ids is not None:
        raise InputError("Ollama takes no token ids")
    if settings.raw:
        text = "".join(message.content for message in messages) + request.prefix
        return "/api/generate", found | {"raw": True, "prompt": text}
    if tools := structured.offered(settings):
        found["tools"] = [tool for tool in tools if tool["function"]["name"] == settings.tool_choice] or tools
    names = {call.id: call.name for message in messages for call in message.calls}
    return "/api/chat", found | {"messages": [_message(message, names) for message in messages]}


def thinking(request: Request) -> dict[str, Any]:
    settings = request.settings
    if settings.raw or (settings.thinking == "auto" and not settings.reasoning_effort):
        return {}
    return {"think": settings.thinking != "off" and (settings.reasoning_effort or True)}
