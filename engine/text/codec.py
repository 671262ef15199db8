"""Messages as JSON: OpenAI's shape for servers and messages files, and the parts that traces and the database keep."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, read_text
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import dumped, member
from tokenglass.engine.text.message import Message, parts_in
from tokenglass.engine.text.parser import Markup, Part, Reasoning, Text, ToolResult, is_apart, spell, split

_REASONING = ("reasoning_content", "reasoning")
_ASKING = ("tools", "tool_choice", "response_format", "format", "json_schema", "guided_json", "structured_outputs")
_CALL = ("name", "arguments", "id", "text", "closed")


def stored_parts(role: str, content: str, parts: tuple[Part, ...]) -> dict[str, Any]:
    """The key `parts`, where the content alone would not give them back."""
    return {} if not parts or parts == parts_in(role, content) else {"parts": [_record(part) for part in parts]}


def restored_parts(records: list[Any]) -> tuple[Part, ...]:
    return tuple(map(_part, records))


def _record(part: Part) -> dict[str, Any]:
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


def to_openai(message: Message, reasoning_field: str | None = None) -> dict[str, Any]:
    """Reasoning that came in a field goes back in one, if the reader has it. Otherwise it stays in the content."""
    parts = message.parts
    if message.calls:
        rest = [part for part in parts if not isinstance(part, ToolCall)]
        record = to_openai(Message(message.role, rest), reasoning_field)
        content = record["content"] or ("" if Text("") in rest else None)
        return record | {"content": content, "tool_calls": [call.as_openai() for call in message.calls]}
    listed = [{"type": "text", "text": part.text} for part in parts]
    if parts and isinstance(result := parts[0], ToolResult):
        given = {key: value for key, value in {"tool_call_id": result.id, "name": result.name}.items() if value}
        return {"role": message.role, "content": listed if parts[1:] else result.text, **given}
    if len(parts) > 1 and all(isinstance(part, Text) for part in parts):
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


def _from_openai(item: Any) -> Message:
    """It takes from `item` the fields that it uses, beyond the role and the content."""
    role, content = "system" if item["role"] == "developer" else item["role"], item.get("content")
    try:
        calls = [_call(each) for each in item.pop("tool_calls", None) or ()] if role == "assistant" else []
    except (KeyError, TypeError, AttributeError):
        raise InputError("each of its tool_calls needs a function with a name and arguments") from None
    if isinstance(content, str) or (content is None and role in ("assistant", "tool")):
        content = [] if content is None and calls else [{"text": content or ""}]
    if (other := next((part["type"] for part in content if "text" not in part), "text")) != "text":
        raise InputError(f"it has a part of type {other!r:.40}, and only text can be sent")
    parts: list[Part] = [Text(part["text"] + "") for part in content]
    if role == "tool" and any(answers := [str(item.pop(key, None) or "") for key in ("tool_call_id", "name")]):
        return Message(role, [ToolResult(part.text, *answers) for part in parts or [Text("")]])
    if thought := next((item.pop(key) for key in _REASONING if item.get(key) and isinstance(item[key], str)), None):
        parts.insert(0, Reasoning(thought))
    elif calls and len(parts) == 1:
        parts = [*parts_in(role, parts[0].text)] or parts
    return Message(role, [*parts, *calls] if calls or len(parts) > 1 else spell(parts))


def asked_for(request: dict[str, Any]) -> dict[str, Any]:
    """The settings for a request's tools and for the shape of its answer, in OpenAI's words or Ollama's."""
    choice, shape = request.get("tool_choice"), request.get("response_format") or request.get("format")
    if isinstance(choice, dict):
        choice = (
            member(choice, "function", "name") or choice.get("name") or {"any": "required"}.get(str(choice.get("type")))
        )
    schema = member(shape, "json_schema", "schema") or member(shape, "schema") or request.get("json_schema")
    schema = schema or request.get("guided_json") or member(request, "structured_outputs", "json")  # vLLM's
    if not schema and (shape == "json" or member(shape, "type") == "json_object"):
        schema = {"type": "object"}
    elif not schema and isinstance(request.get("format"), dict):
        schema = shape
    given = {"tools": request.get("tools"), "json_schema": schema}
    values = {name: dumped(value) for name, value in given.items() if value and isinstance(value, list | dict)}
    return values | ({"tool_choice": choice} if choice else {})


def read_json(path: Path, what: str) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); it must hold {what}") from None


def read_request(path: Path, note: Callable[[str], object]) -> tuple[list[Message], dict[str, Any]]:
    """A list of messages, or a request that has one as `messages`; and the settings that it `asked_for`."""
    items, values = read_json(path, "one list of messages"), {}
    if isinstance(items, dict):
        values = asked_for(items)
        used = ("messages", *(_ASKING if values else ()))
        if "messages" in items and (others := [key for key in items if key not in used]):
            kept = "messages, tools and response format" if values else "messages"
            note(f"Only the {kept} in {path} are used, not its {', '.join(others)}.")
        items = items.get("messages")
    if not isinstance(items, list) or not items:
        raise InputError(f"{path} must hold a list of messages, each with a role and content")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_from_openai(item))
            json.dumps([*map(_record, messages[-1].parts)], ensure_ascii=False).encode()
        except (KeyError, TypeError):
            raise InputError(f"{path}: message {number} needs a role and text content") from None
        except UnicodeEncodeError:
            raise InputError(f"{path}: message {number} is not valid UTF-8 text") from None
        except InputError as error:
            raise InputError(f"{path}: message {number}: {error}") from None
    if left := dict.fromkeys(key for item in items for key in item if key not in ("role", "content") and item[key]):
        note(f"The model does not see these fields of the messages in {path}: {', '.join(left)}.")
    return messages, values


def read_messages(path: Path, note: Callable[[str], object] = lambda _: None) -> list[Message]:
    """An OpenAI-style messages file: a JSON list of {role, content}, or an object with such a list as `messages`."""
    messages, values = read_request(path, note)
    if values:
        note(f"Only the messages in {path} are used, not its {', '.join(values)}.")
    return messages
