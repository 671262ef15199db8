"""Messages as JSON: the parts that traces and the database keep, and OpenAI's shape for servers and messages files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image, read_image
from tokenglass.engine.text.literals import to_json
from tokenglass.engine.text.message import Message, parts_in
from tokenglass.engine.text.parser import Markup, Part, Reasoning, Text, ToolResult, is_field_reasoning, spell, split

IMAGE_TYPES = ("image_url", "input_image", "image")  # the `type` of a part that is an image, in any API's spelling

IMAGE_DIGEST = re.compile("[0-9a-f]{64}")
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_IMAGE_FIELDS = ("image_url", "source", "image", "path", "url")  # where such a part may have its image


# The stored form


def stored_parts(role: str, content: str, parts: tuple[Part, ...]) -> dict[str, Any]:
    """The field `parts` for a stored message, or no field if its content alone gives the parts back."""
    if not parts or parts == parts_in(role, content):
        return {}
    return {"parts": [_stored_part(part) for part in parts]}


def restored_parts(records: list[Any], fetch: Callable[[str], bytes] = lambda _: b"") -> tuple[Part, ...]:
    """The parts that `stored_parts` wrote. `fetch` gives the data of an image, which is kept apart under its digest."""
    return tuple(_restored_part(record, fetch) for record in records)


def _stored_part(part: Part) -> dict[str, Any]:
    match part:
        case Image():
            return {"type": "image", "digest": part.digest, "name": part.name, "size": part.size, "frames": part.frames}
        case ToolCall():
            return {
                "type": "tool_call",
                "name": part.name,
                "arguments": part.arguments,
                "id": part.id,
                "text": part.text,
                "closed": part.closed,
            }
        case ToolResult():
            return {"type": "tool_result", "text": part.text, "id": part.id, "name": part.name}
        case Reasoning():
            return {"type": "reasoning", "text": part.text, "markers": part.markers, "closed": part.closed}
        case Text():
            return {"type": "text", "text": part.text}
    return {"type": "markup", "text": part.text}


def _restored_part(record: dict[str, Any], fetch: Callable[[str], bytes]) -> Part:
    match record["type"]:
        case "image":
            return _restored_image(record, fetch)
        case "tool_call":
            return ToolCall(record["name"], record["arguments"], record["id"], record["text"], record["closed"])
        case "tool_result":
            return ToolResult(record["text"], record["id"], record["name"])
        case "reasoning":
            markers = tuple(record["markers"]) if record.get("markers") else None
            return Reasoning(record["text"], markers, record["closed"])
        case "text":
            return Text(record["text"])
        case "markup":
            return Markup(record["text"])
    raise KeyError(record["type"])


def _restored_image(record: dict[str, Any], fetch: Callable[[str], bytes]) -> Image:
    digest = record["digest"]
    if not IMAGE_DIGEST.fullmatch(digest):
        raise ValueError(digest)
    width, height = map(int, record["size"])
    return Image(digest, str(record["name"]), (width, height), fetch(digest), int(record["frames"]))


# To OpenAI's shape


def to_openai(message: Message, reasoning_field: str | None = None) -> dict[str, Any]:
    """A message in OpenAI's shape. `reasoning_field` is where the reader takes reasoning, if it has such a field."""
    parts = message.parts
    if message.calls:
        return _with_calls(message, reasoning_field)
    if parts and isinstance(parts[0], ToolResult):
        return _tool_result(message, parts[0])
    if message.images or (len(parts) > 1 and all(isinstance(part, Text) for part in parts)):
        return {"role": message.role, "content": _content_list(parts)}
    if not _reasoning_leaves_content(message, reasoning_field):
        return {"role": message.role, "content": message.content}
    reasoning, answer, _ = split(parts)
    record = {"role": message.role, "content": answer}
    if reasoning_field and reasoning:
        record[reasoning_field] = reasoning
    return record


def _reasoning_leaves_content(message: Message, reasoning_field: str | None) -> bool:
    """Whether a message's reasoning is taken out of its content.

    Reasoning that came in a field goes back in one, if the reader has it. Reasoning that was written in the content
    stays there, unless it has markers that only its own template can read.
    """
    if any(is_field_reasoning(part) for part in message.parts):
        return bool(reasoning_field)
    return message.role == "assistant" and split(message.content) != split(message.parts)


def _with_calls(message: Message, reasoning_field: str | None) -> dict[str, Any]:
    other_parts = [part for part in message.parts if not isinstance(part, ToolCall)]
    record = to_openai(Message(message.role, other_parts), reasoning_field)
    if not record["content"] and Text("") not in other_parts:  # content that was given as empty stays so
        record["content"] = None
    record["tool_calls"] = [call.as_openai() for call in message.calls]
    return record


def _tool_result(message: Message, result: ToolResult) -> dict[str, Any]:
    content = _content_list(message.parts) if len(message.parts) > 1 else result.text
    record = {"role": message.role, "content": content}
    if result.id:
        record["tool_call_id"] = result.id
    if result.name:
        record["name"] = result.name
    return record


def _content_list(parts: tuple[Part, ...]) -> list[dict[str, Any]]:
    return [_content_item(part) for part in parts]


def _content_item(part: Part) -> dict[str, Any]:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url()}}
    return {"type": "text", "text": part.text}


# From OpenAI's shape


def from_openai(record: Any, folder: Path | None = None) -> Message:
    """The message that a record in OpenAI's shape spells. Raises InputError, KeyError or TypeError if it is malformed.

    It removes from `record` each field that it uses, other than the role and the content, so that the caller can tell
    which fields the model will not see. An image may be a file only if there is a `folder` for its path to start from.
    """
    role = "system" if record["role"] == "developer" else record["role"]
    calls = _pop_calls(record) if role == "assistant" else []
    content = _content_items(record.get("content"), role, has_calls=bool(calls))
    parts = [_read_part(item, folder) for item in (*_pop_images(record), *content)]
    if any(isinstance(part, Image) for part in parts):
        return Message(role, [part for part in parts if part != Text("")])

    if role == "tool":
        call_id = str(record.pop("tool_call_id", None) or "")
        tool_name = str(record.pop("name", None) or "")
        if call_id or tool_name:
            texts = [part.text for part in parts] or [""]
            return Message(role, [ToolResult(text, call_id, tool_name) for text in texts])

    reasoning = _pop_reasoning(record)
    if reasoning:
        parts.insert(0, Reasoning(reasoning))
    elif calls and len(parts) == 1:  # its reasoning may be in the text, and a message of parts is not parsed again
        parts = list(parts_in(role, parts[0].text)) or parts
    if calls or len(parts) > 1:
        return Message(role, [*parts, *calls])
    return Message(role, spell(parts))


def _content_items(content: Any, role: str, *, has_calls: bool) -> Any:
    """Content as a list of items. Only an assistant's or a tool's may be null."""
    if isinstance(content, str):
        return [{"text": content}]
    if content is None and role in ("assistant", "tool"):
        return [] if has_calls else [{"text": ""}]
    return content


def _pop_calls(record: Any) -> list[ToolCall]:
    items = record.pop("tool_calls", None) or ()
    try:
        return [_read_call(item) for item in items]
    except (KeyError, TypeError, AttributeError):
        raise InputError("each of its tool_calls needs a function with a name and arguments") from None


def _read_call(item: Any) -> ToolCall:
    """An entry of `tool_calls`. Ollama gives the arguments as an object, and no id."""
    name = item["function"]["name"]
    arguments = item["function"].get("arguments", "")
    if not isinstance(name, str) or not name:
        raise InputError("it has a tool call with no name")
    if not isinstance(arguments, str):
        arguments = to_json(arguments)
    return ToolCall(name, arguments, str(item.get("id") or ""))


def _pop_images(record: Any) -> list[dict[str, Any]]:
    """The images that a message has beside its content, as Ollama's do, as items of content."""
    items = []
    for image in record.pop("images", None) or ():
        is_url = "://" in str(image)[:12]
        source = {"url": image} if is_url else {"data": image}
        items.append({"type": "image", "source": source})
    return items


def _pop_reasoning(record: Any) -> str | None:
    for field in _REASONING_FIELDS:
        if record.get(field) and isinstance(record[field], str):
            return str(record.pop(field))
    return None


def _read_part(item: Any, folder: Path | None) -> Part:
    """An item of content: a text, or an image as OpenAI, Anthropic or transformers spells it."""
    if "text" in item:
        if not isinstance(item["text"], str):
            raise TypeError("a part's text is not a string")
        return Text(item["text"])
    if item["type"] not in IMAGE_TYPES:
        raise InputError(f"it has a part of type {item['type']!r:.40}, and only text and images can be sent")
    source = next((item[field] for field in _IMAGE_FIELDS if item.get(field)), None)
    if isinstance(source, dict):
        source = f"data:;base64,{source['data']}" if "data" in source else source.get("url")
    if not isinstance(source, str):
        raise InputError("it has an image with no url")
    return read_image(source, folder)
