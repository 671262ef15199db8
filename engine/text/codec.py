"""Messages as JSON: OpenAI's shape for servers and messages files, and the parts that traces and the database keep."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image, read_image
from tokenglass.engine.text.literals import dumped
from tokenglass.engine.text.message import Message, parts_in
from tokenglass.engine.text.parser import Markup, Part, Reasoning, Text, ToolResult, is_apart, spell, split

_REASONING = ("reasoning_content", "reasoning")
_CALL = ("name", "arguments", "id", "text", "closed")


def stored_parts(role: str, content: str, parts: tuple[Part, ...]) -> dict[str, Any]:
    """The key `parts`, where the content alone would not give them back."""
    return {} if not parts or parts == parts_in(role, content) else {"parts": [_record(part) for part in parts]}


def restored_parts(records: list[Any], fetch: Callable[[str], bytes] = lambda _: b"") -> tuple[Part, ...]:
    """`fetch` gives the data of an image, which is kept apart under its digest."""
    return tuple(_image(record, fetch) if record["type"] == "image" else _part(record) for record in records)


def _image(record: dict[str, Any], fetch: Callable[[str], bytes]) -> Image:
    if not re.fullmatch("[0-9a-f]{64}", digest := record["digest"]):
        raise ValueError(digest)
    width, height = map(int, record["size"])
    return Image(digest, str(record["name"]), (width, height), fetch(digest), int(record["frames"]))


def _record(part: Part) -> dict[str, Any]:
    if isinstance(part, Image):
        return {"type": "image", "digest": part.digest, "name": part.name, "size": part.size, "frames": part.frames}
    if isinstance(part, ToolCall):
        return {"type": "tool_call", **{key: getattr(part, key) for key in _CALL}}
    if isinstance(part, ToolResult):
        return {"type": "tool_result", "text": part.text, "id": part.id, "name": part.name}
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
        case "tool_call":
            return ToolCall(*(record[key] for key in _CALL))
        case "tool_result":
            return ToolResult(record["text"], record["id"], record["name"])
    raise KeyError(record["type"])


def _listed(part: Part) -> dict[str, Any]:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url()}}
    return {"type": "text", "text": part.text}


def to_openai(message: Message, reasoning_field: str | None = None) -> dict[str, Any]:
    """Reasoning that came in a field goes back in one, if the reader has it. Otherwise it stays in the content."""
    parts = message.parts
    if message.calls:
        rest = [part for part in parts if not isinstance(part, ToolCall)]
        record = to_openai(Message(message.role, rest), reasoning_field)
        content = record["content"] or ("" if Text("") in rest else None)
        return record | {"content": content, "tool_calls": [call.as_openai() for call in message.calls]}
    listed = [*map(_listed, parts)]
    if parts and isinstance(result := parts[0], ToolResult):
        given = {key: value for key, value in {"tool_call_id": result.id, "name": result.name}.items() if value}
        return {"role": message.role, "content": listed if parts[1:] else result.text, **given}
    if message.images or (len(parts) > 1 and all(isinstance(part, Text) for part in parts)):
        return {"role": message.role, "content": listed}
    framed = message.role == "assistant" and split(message.content) != split(parts)  # only its own template reads it
    if reasoning_field if any(map(is_apart, parts)) else framed:
        thought, answer, _ = split(parts)
        field = {reasoning_field: thought} if reasoning_field and thought else {}
        return {"role": message.role, "content": answer, **field}
    return {"role": message.role, "content": message.content}


def _call(item: Any) -> ToolCall:
    """Ollama gives the arguments as an object, and no id."""
    name, arguments = item["function"]["name"], item["function"].get("arguments", "")
    if not isinstance(name, str) or not name:
        raise InputError("it has a tool call with no name")
    return ToolCall(name, arguments if isinstance(arguments, str) else dumped(arguments), str(item.get("id") or ""))


def _given(part: Any, folder: Path | None) -> Part:
    """A text, or an image as OpenAI, Anthropic or transformers spells it."""
    if "text" in part:
        return Text(part["text"] + "")
    if part["type"] not in ("image_url", "input_image", "image"):
        raise InputError(f"it has a part of type {part['type']!r:.40}, and only text and images can be sent")
    place = next(filter(None, map(part.get, ("image_url", "source", "image", "path", "url"))), None)
    if isinstance(place, dict):
        place = f"data:;base64,{place['data']}" if "data" in place else place.get("url")
    if not isinstance(place, str):
        raise InputError("it has an image with no url")
    return read_image(place, folder)


def from_openai(item: Any, folder: Path | None = None) -> Message:
    """It takes from `item` the fields that it uses, beyond the role and the content.

    An image may be a file only if there is a `folder` for its path to start from.
    """
    role, content = "system" if item["role"] == "developer" else item["role"], item.get("content")
    try:
        calls = [_call(each) for each in item.pop("tool_calls", None) or ()] if role == "assistant" else []
    except (KeyError, TypeError, AttributeError):
        raise InputError("each of its tool_calls needs a function with a name and arguments") from None
    if isinstance(content, str) or (content is None and role in ("assistant", "tool")):
        content = [] if content is None and calls else [{"text": content or ""}]
    encoded = [  # Ollama's
        {"type": "image", "source": {"url" if "://" in str(data)[:12] else "data": data}}
        for data in item.pop("images", None) or ()
    ]
    parts = [_given(part, folder) for part in (*encoded, *content)]
    if any(isinstance(part, Image) for part in parts):
        return Message(role, [part for part in parts if part != Text("")])
    if role == "tool" and any(answers := [str(item.pop(key, None) or "") for key in ("tool_call_id", "name")]):
        return Message(role, [ToolResult(part.text, *answers) for part in parts or [Text("")]])
    if thought := next((item.pop(key) for key in _REASONING if item.get(key) and isinstance(item[key], str)), None):
        parts.insert(0, Reasoning(thought))
    elif calls and len(parts) == 1:
        parts = [*parts_in(role, parts[0].text)] or parts
    return Message(role, [*parts, *calls] if calls or len(parts) > 1 else spell(parts))
