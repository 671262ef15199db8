"""The body of another client's request, in any of the APIs: what it asks for, and how to show it to someone else."""

import copy
import json
import shlex
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import named
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.apis import APIS, api_of
from tokenglass.engine.remote.apis.api import Api, Record, text_of
from tokenglass.engine.remote.checkable import checkable
from tokenglass.engine.request import Request
from tokenglass.engine.text.codec import from_openai
from tokenglass.engine.text.literals import member
from tokenglass.engine.text.message import PROMPT_LIMIT, ROLES, Message
from tokenglass.engine.text.requests import asked_for

Place = tuple[str | int, ...]  # the keys and indices that lead to a value in a body

_TEXT_KEYS = ("content", "text", "prompt", "input", "system", "instructions", "description", "output")
_IDENTITY_FIELDS = (
    "user",
    "user_id",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "prompt_cache_key",
    "session_id",
)
_SPEAKERS = ("user", "assistant", "system", "developer")  # a tool result's `name` is its tool's, not a person's
_LONGEST_ARGUMENT = 100_000  # characters of a command line; Linux takes 128 KiB in one argument
_MOST_BYTES_PER_CHARACTER = 4


def _sampler_settings() -> dict[str, str]:
    settings = {name: name for name in named("Sampling") if name not in ("stop_loops", "logit_bias")}
    settings |= {"typical_p": "typical", "repetition_penalty": "repeat_penalty"}
    for api in APIS:
        settings[api.limit_key] = "max_tokens"
        settings |= api.setting_aliases
    return settings


# The setting that each sampling field stands for. Servers take one API's fields in another, so one table serves all.
SAMPLERS = _sampler_settings()


def read(exchange: Exchange, settings: Settings) -> Request:
    """What a recorded request asks for. Whatever cannot be read is passed over, and fails nothing.

    `settings` gives the server's address and how to record.
    """
    api = api_of(exchange)
    body = _printable_copy(exchange.body)
    messages = messages_in(api, body)
    structure, unchecked = structure_settings(api, body)
    asked = _with_valid_values(_base_settings(settings), structure | _other_settings(api, body))
    return Request(messages, asked, verbatim=exchange, unchecked=unchecked)


def messages_in(api: Api, body: Record) -> list[Message]:
    return [_message(record) for record in api.messages(_printable_copy(body))]


def structure_settings(api: Api, body: Record) -> tuple[dict[str, Any], list[str]]:
    """The settings for a request's tools and schema, and a sentence for each part that no check can use."""
    # A server's built-in tools have no name.
    tools = [tool for tool in api.tools(body) if tool.get("function") or tool.get("name")]
    asked = asked_for({"response_format": api.answer_format(body), **body, "tools": tools})
    if asked.get("tool_choice") != "none" and not all(map(_is_a_function, api.tools(body))):
        asked.pop("tool_choice", None)  # a tool that the server runs, or a free-form one, can meet it unseen
    return checkable(asked)


def _is_a_function(tool: Record) -> bool:
    return tool.get("type") in (None, "function") or "input_schema" in tool


def _printable_copy(body: Record) -> Record:
    """A deep copy, with a question mark for each lone surrogate."""
    printable: Record = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    return printable


def _message(record: Record) -> Message:
    """A chat message; or if it is malformed, as much of its text as a message can hold."""
    with suppress(InputError, LookupError, TypeError, AttributeError):
        return from_openai({"content": "", **record})
    role = record["role"] if record["role"] in ROLES else "user"
    return Message(role, text_of(record.get("content"))[: PROMPT_LIMIT // _MOST_BYTES_PER_CHARACTER])


def _other_settings(api: Api, body: Record) -> dict[str, Any]:
    """The unchecked values of a request's settings, other than those for its tools and schema."""
    values: dict[str, Any] = {}
    for field, value in api.sampling(body).items():
        if field in SAMPLERS and value is not None:
            values[SAMPLERS[field]] = value
    values["model"] = body.get("model")
    grammar = body.get("grammar")
    if isinstance(grammar, str) and "::=" in grammar:  # any other text would be taken for a file's name
        values["grammar"] = grammar
    if isinstance(body.get("chat_template_kwargs"), dict):
        values["chat_template_kwargs"] = body["chat_template_kwargs"]
    if body.get("reasoning_effort") == "none":
        values["thinking"] = "off"
    return values | api.settings(body)


def _base_settings(settings: Settings) -> Settings:
    """The defaults, but for the server's address and how to record."""
    kept = {name: getattr(settings, name) for name in named("Model", "Recording")}
    return Settings().taking(kept | {"model_defaults": False}, Origin.DEFAULT)


def _with_valid_values(settings: Settings, values: dict[str, Any]) -> Settings:
    for name, value in values.items():
        if value is not None:
            with suppress(InputError):
                settings = settings.taking({name: SPECS[name].check(value)}, Origin.REQUEST)
    return settings


def without_identity(body: Record) -> Record:
    """The body without the fields that say who asked."""
    anonymous = _with_speakers_named(body, None)
    return {key: value for key, value in anonymous.items() if key not in _IDENTITY_FIELDS}


def with_blank_identity(body: Record) -> Record:
    """The body with the fields that say who asked, but with x for each of their texts."""
    blanked = {key: rewritten(body[key], lambda _key, _text: "x") for key in _IDENTITY_FIELDS if key in body}
    return _with_speakers_named(body, "x") | blanked


def _with_speakers_named(body: Record, name: str | None) -> Record:
    """The body with another name for each speaker that has one. None takes the names out."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        return body
    return body | {"messages": [_renamed(message, name) for message in messages]}


def _renamed(message: Any, name: str | None) -> Any:
    if member(message, "role") not in _SPEAKERS or "name" not in message:
        return message
    renamed = {key: value for key, value in message.items() if key != "name"}
    if name:
        renamed["name"] = name
    return renamed


def rewritten(value: Any, change: Callable[[str, str], str], *, key: str = "", but: Container[str] = ()) -> Any:
    """A copy of a JSON value with `change(key, text)` for each text. What is under the keys in `but` stays as it is."""
    if isinstance(value, dict):
        return {
            name: inner if name in but else rewritten(inner, change, key=name, but=but) for name, inner in value.items()
        }
    if isinstance(value, list):
        return [rewritten(item, change, key=key, but=but) for item in value]
    if isinstance(value, str):
        return change(key, value)
    return value


def replaced(body: Record, place: Place, value: Any) -> Record:
    """A copy of a body with another value in one place. None leaves the place out."""
    changed = copy.deepcopy(body)
    *path, last = place
    holder: Any = changed
    for key in path:
        if isinstance(holder, dict) and not isinstance(holder.get(key), dict | list):
            holder[key] = {}
        holder = holder[key]
    holder[last] = value
    if value is None:
        del holder[last]
    return changed


def texts_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Each text of a body that the model is to read, with its place."""
    if isinstance(value, dict):
        members = list(value.items())
    elif isinstance(value, list):
        members = list(enumerate(value))
    else:
        return
    for key, inner in members:
        if key in _TEXT_KEYS and isinstance(inner, str):
            yield (*place, key), inner
        yield from texts_in(inner, (*place, key))


def with_texts_at(body: Record, texts: Mapping[Place, str]) -> Record:
    """A copy of a body with other texts at places that `texts_in` gave."""
    changed = copy.deepcopy(body)
    for (*path, last), text in texts.items():
        holder: Any = changed
        for key in path:
            holder = holder[key]
        holder[last] = text
    return changed


def curl(root: str, exchange: Exchange, variable: str | None = None) -> str:
    """A shell command that sends the request again. `variable` is the environment variable that holds the key."""
    command = f"curl -N {shlex.quote(root + exchange.path)} -H 'Content-Type: application/json'"
    if variable and variable.isidentifier():
        command += f' -H "Authorization: Bearer ${variable}"'
    body = shlex.quote(json.dumps(exchange.body, separators=(",", ":")))  # ASCII, so it cannot drive a terminal
    if len(body) < _LONGEST_ARGUMENT:
        return f"{command} -d {body}"
    return f"printf %s {body} | {command} -d @-"
