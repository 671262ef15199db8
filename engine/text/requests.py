"""A request as a file: its messages, its tools and the shape that it wants for the answer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError, read_text
from tokenglass.engine.text.codec import from_openai, stored_parts
from tokenglass.engine.text.literals import dumped, member
from tokenglass.engine.text.message import Message

_LIMIT = 96 * MIB  # room for the largest image, in base64
_ASKING = ("tools", "tool_choice", "response_format", "format", "json_schema", "guided_json", "structured_outputs")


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
        return json.loads(read_text(path, _LIMIT))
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
            messages.append(message := from_openai(item, path.parent))
            json.dumps(stored_parts(message.role, message.content, message.parts), ensure_ascii=False).encode()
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
