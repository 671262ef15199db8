"""A request as a file: its messages, its tools and the format that it wants for the answer.

A file does not say which server it was written for, so each of these is read in all its common spellings.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError, read_text
from tokenglass.engine.text.codec import from_openai, stored_parts
from tokenglass.engine.text.literals import member, to_json
from tokenglass.engine.text.message import Message

_FILE_LIMIT = 96 * MIB  # room for the largest image, in base64
_CHOICE_TYPES = {"any": "required", "none": "none"}  # Anthropic's
_STRUCTURE_FIELDS = (  # those that `asked_for` reads
    "tools",
    "tool_choice",
    "response_format",
    "format",
    "json_schema",
    "guided_json",
    "structured_outputs",
)


def read_messages_file(path: Path, note: Callable[[str], object]) -> tuple[list[Message], dict[str, Any]]:
    """The messages in a file, and the settings that it `asked_for` if it is a whole request.

    `note` is told of whatever in the file has no effect.
    """
    return messages_in(read_json(path, "one list of messages"), str(path), path.parent, note)


def messages_in(
    document: Any, place: str, folder: Path, note: Callable[[str], object]
) -> tuple[list[Message], dict[str, Any]]:
    """The same for JSON that is already parsed. `place` names it in a message, and its images lie in `folder`."""
    records = document
    values: dict[str, Any] = {}
    if isinstance(document, dict):
        records = document.get("messages")
        values = asked_for(document)
        if "messages" in document:
            _note_unused_fields(place, document, note, has_settings=bool(values))
    if not isinstance(records, list) or not records:
        raise InputError(f"{place} must hold a list of messages, each with a role and content")
    messages = [_read_message(place, folder, number, record) for number, record in enumerate(records, 1)]
    unseen = _fields_left_in(records)
    if unseen:
        note(f"The model does not see these fields of the messages in {place}: {', '.join(unseen)}.")
    return messages, values


def read_json(path: Path, what: str) -> Any:
    """The JSON in a file. `what` says what it should hold, for the error."""
    try:
        return json.loads(read_text(path, _FILE_LIMIT))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); it must hold {what}") from None


def asked_for(request: dict[str, Any]) -> dict[str, Any]:
    """The settings `tools`, `json_schema` and `tool_choice`, as far as a request gives them."""
    values: dict[str, Any] = {}
    documents = {"tools": request.get("tools"), "json_schema": _answer_schema(request)}
    for name, document in documents.items():
        if document and isinstance(document, list | dict):
            values[name] = to_json(document)
    choice = _tool_choice(request.get("tool_choice"))
    if choice:
        values["tool_choice"] = choice
    return values


def _tool_choice(choice: Any) -> Any:
    """A tool choice as the setting has it: a word, or the name of a tool."""
    if not isinstance(choice, dict):
        return choice
    name = member(choice, "function", "name") or choice.get("name")
    if name:
        return name
    return _CHOICE_TYPES.get(str(choice.get("type")))


def _answer_schema(request: dict[str, Any]) -> Any:
    """The JSON schema that a request holds its answer to, if any."""
    answer_format = request.get("response_format") or request.get("format")
    schema = (
        member(answer_format, "json_schema", "schema")
        or member(answer_format, "schema")
        or request.get("json_schema")
        or request.get("guided_json")  # this one and the next are vLLM's
        or member(request, "structured_outputs", "json")
    )
    if schema:
        return schema
    if answer_format == "json" or member(answer_format, "type") == "json_object":
        return {"type": "object"}
    if isinstance(request.get("format"), dict):  # Ollama's `format` is the schema itself
        return answer_format
    return None


def _note_unused_fields(
    place: str, request: dict[str, Any], note: Callable[[str], object], *, has_settings: bool
) -> None:
    if has_settings:
        used_fields = ["messages", *_STRUCTURE_FIELDS]
        used = "messages, tools and response format"
    else:
        used_fields = ["messages"]
        used = "messages"
    unused = [field for field in request if field not in used_fields]
    if unused:
        note(f"Only the {used} in {place} are used, not its {', '.join(unused)}.")


def _read_message(place: str, folder: Path, number: int, record: Any) -> Message:
    """One message of a file. Any fault in it becomes an InputError that says which message it is."""
    try:
        message = from_openai(record, folder)
        _require_storable(message)
    except (KeyError, TypeError):
        raise InputError(f"{place}: message {number} needs a role and text content") from None
    except UnicodeEncodeError:
        raise InputError(f"{place}: message {number} is not valid UTF-8 text") from None
    except InputError as error:
        raise InputError(f"{place}: message {number}: {error}") from None
    return message


def _require_storable(message: Message) -> None:
    """Raise UnicodeEncodeError if a part outside the message's content, such as a call, holds a lone surrogate."""
    json.dumps(stored_parts(message.role, message.content, message.parts), ensure_ascii=False).encode()


def _fields_left_in(records: list[dict[str, Any]]) -> list[str]:
    """The fields with a value that `from_openai` did not take from these records, each once."""
    fields: list[str] = []
    for record in records:
        fields += [field for field, value in record.items() if value and field not in ("role", "content")]
    return list(dict.fromkeys(fields))
