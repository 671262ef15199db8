"""The chats that the GGUF's template and the original's both render."""

import json
from typing import NamedTuple

from tokenglass.engine import Message
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import ToolResult

_LONG_CHAT_EXCHANGES = 100
_LONG_MESSAGE_WORDS = 20_000  # over 100,000 characters
_CODE = (
    "def first(rows):\n    for row in rows:\n        if row:\n\t\t\treturn row  # {0}\n\n\n    return None \r\n# {0}"
)
_CALL_ID = "call00001"
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The program."}},
    "required": ["code"],
}
_FUNCTION = {"name": "run", "description": "Run a program.", "parameters": _PARAMETERS}
_TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])


class SampleChat(NamedTuple):
    name: str  # as a summary gives it
    messages: list[Message]
    tools: str | None = None  # as the setting has them


def sample_chats() -> list[SampleChat]:
    """The chats, plainest first. No text is in a chat twice, so that the loss of one shows."""
    system = Message("system", "Be brief.")
    question = Message("user", "What is 2 + 2?")
    two_turns = [question, Message("assistant", "It is 4."), Message("user", "And twice that?")]
    with_system = [system, *two_turns]
    chats = [
        SampleChat("one question", [question]),
        SampleChat("a system prompt", [system, question]),
        SampleChat("three turns", [*with_system, Message("assistant", "That is 8."), Message("user", "Thanks")]),
        SampleChat("two turns", two_turns),
        SampleChat("a long chat", _long_chat()),
    ]
    for name, write in (("code", _CODE.format), ("spaces and markup", _markup), ("long messages", _long_text)):
        turns = [Message("user", write("A")), Message("assistant", write("B")), Message("user", write("C"))]
        call = ToolCall("run", json.dumps({"code": write("D")}), _CALL_ID)
        result = ToolResult(write("E"), _CALL_ID, call.name)
        tool_use = [question, Message("assistant", [call]), Message("tool", [result])]
        chats.append(SampleChat(name, turns))  # some templates refuse a system prompt
        chats.append(SampleChat(f"{name} in a system prompt", [Message("system", write("F")), question]))
        chats.append(SampleChat(f"{name} in tool use", tool_use, _TOOLS))
    return chats


def _long_chat() -> list[Message]:
    chat = []
    for exchange in range(_LONG_CHAT_EXCHANGES):
        chat.append(Message("user", f"Question {exchange}?"))
        chat.append(Message("assistant", f"Answer {exchange}."))
    chat.append(Message("user", "Thanks"))
    return chat


def _markup(label: str) -> str:
    return f'\n \t <b>{label}</b> & "it\'s"\n\n\n\té\\n \n'


def _long_text(label: str) -> str:
    return " ".join(f"{label}{number}" for number in range(_LONG_MESSAGE_WORDS))
