"""Messages as JSON: OpenAI's shape for servers and messages files, and the parts that traces and the database keep."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, read_text
from tokenglass.engine.text.message import Message, parts_in
from tokenglass.engine.text.parser import Markup, Part, Reasoning, Text, is_apart, spell, split

_REASONING = ("reasoning_content", "reasoning")


def stored_parts(role: str, content: str, parts: tuple[Part, ...]) -> dict[str, Any]:
    """The key `parts`, where the content alone would not give them back."""
    return {} if not parts or parts == parts_in(role, content) else {"parts": [_record(part) for part in parts]}


def restored_parts(records: list[Any]) -> tuple[Part, ...]:
    return tuple(map(_part, records))


def _record(part: Part) -> dict[str, Any]:
    if not isinstance(part, Reasoning):
        return {"type": "text" if isinstance(part, Text) else "markup", "text": part.text}
    return {"type": "reasoning", "text": part.text, "markers": part.markers, "closed": part.closed}


def _part(record: dict[str, Any]) -> Part:
    match record["type"]:
        case "text":
            return Text(record["text"])
        case "markup":
            return Markup(record["text"])
        case "reasoning":
            return Reasoning(record["text"], tuple(record.get("markers") or ()) or None, record["closed"])
    raise KeyError(record["type"])


def to_openai(message: Message, reasoning_field: str | None = None) -> dict[str, Any]:
    """Reasoning that came in a field goes back in one, if the reader has it. Otherwise it stays in the content."""
    parts = message.parts
    if len(parts) > 1 and all(isinstance(part, Text) for part in parts):
        return {"role": message.role, "content": [{"type": "text", "text": part.text} for part in parts]}
    framed = message.role == "assistant" and split(message.content) != split(parts)  # only its own template reads it
    if reasoning_field if any(map(is_apart, parts)) else framed:
        thought, answer, _ = split(parts)
        field = {reasoning_field: thought} if reasoning_field and thought else {}
        return {"role": message.role, "content": answer, **field}
    return {"role": message.role, "content": message.content}


def _from_openai(item: Any) -> Message:
    role, content = "system" if item["role"] == "developer" else item["role"], item.get("content")
    if isinstance(content, str) or (content is None and role == "assistant"):
        content = [{"text": content or ""}]
    if (other := next((part["type"] for part in content if "text" not in part), "text")) != "text":
        raise InputError(f"it has a part of type {other!r:.40}, and only text can be sent")
    parts: list[Part] = [Text(part["text"]) for part in content]
    if thought := next((item.pop(key) for key in _REASONING if item.get(key) and isinstance(item[key], str)), None):
        parts.insert(0, Reasoning(thought))
    return Message(role, parts if len(parts) > 1 else spell(parts))


def read_messages(path: Path, note: Callable[[str], object] = lambda _: None) -> list[Message]:
    """An OpenAI-style messages file: a JSON list of {role, content}, or an object with such a list as `messages`."""
    try:
        items = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); it must hold one list of messages") from None
    if isinstance(items, dict):
        if "messages" in items and (others := [key for key in items if key != "messages"]):
            note(f"Only the messages in {path} are used, not its {', '.join(others)}.")
        items = items.get("messages")
    if not isinstance(items, list) or not items:
        raise InputError(f"{path} must hold a list of messages, each with a role and content")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_from_openai(item))
        except (KeyError, TypeError):
            raise InputError(f"{path}: message {number} needs a role and text content") from None
        except InputError as error:
            raise InputError(f"{path}: message {number}: {error}") from None
    if left := dict.fromkeys(key for item in items for key in item if key not in ("role", "content") and item[key]):
        note(f"The model does not see these fields of the messages in {path}: {', '.join(left)}.")
    return messages
