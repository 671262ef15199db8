"""Ollama's /api/chat."""

from tokenglass.engine import structured
from tokenglass.engine.remote.apis import chat_format, ollama
from tokenglass.engine.remote.apis.api import Outgoing, Record, SendOptions
from tokenglass.engine.request import Request
from tokenglass.engine.text.literals import member
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import ToolResult, split


class OllamaChat(ollama.OllamaApi):
    name = "Ollama's chat API"
    path = "/api/chat"
    turns_key = "messages"

    def recognises(self, record: Record) -> bool:
        has_content = isinstance(member(record, "message", "content"), str)
        return has_content or member(record, "message", "role") == "assistant"

    def outgoing(self, request: Request, options: SendOptions) -> Outgoing:
        settings = request.settings
        required = ollama.required_fields(request, options)
        tools = structured.offered(settings)
        if tools:  # there is no field for a tool choice, so a tool that is chosen is offered alone
            chosen = [tool for tool in tools if tool["function"]["name"] == settings.tool_choice]
            required["tools"] = chosen or tools
        required["messages"] = _messages(request.with_system())
        return Outgoing(self, "/api/chat", required, ollama.optional_fields(settings, options))


def _messages(messages: list[Message]) -> list[Record]:
    tool_names = {call.id: call.name for message in messages for call in message.calls}
    return [_message(message, tool_names) for message in messages]


def _message(message: Message, tool_names: dict[str, str]) -> Record:
    """A message without its empty fields. `tool_names` has the tool that each call in the chat went to, by its id."""
    parts = split(message.parts)
    extras: Record = {
        "thinking": parts.reasoning,
        "images": [image.url().partition(",")[2] for image in message.images],
        "tool_calls": [chat_format.tool_call(call.id, call.name, call.values or {}) for call in message.calls],
    }
    first_part = message.parts[0] if message.parts else None
    if isinstance(first_part, ToolResult):
        extras["tool_call_id"] = first_part.id
        extras["tool_name"] = first_part.name or tool_names.get(first_part.id)
    filled = {key: value for key, value in extras.items() if value}
    return {"role": message.role, "content": parts.answer, **filled}


OLLAMA_CHAT = OllamaChat()
