"""Reading the settings for tools and structured output, which are given as a file or as the text itself.

Each setting is kept as its text, so that a trace does not need its file. A ValueError's message reads on from the
setting's name.
"""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenglass.configs.errors import InputError
from tokenglass.configs.files import MIB, read_text

_SIZE_LIMIT = MIB
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_DEFINITIONS = "#/$defs/"


def schema(given: str) -> str:
    """A JSON schema as checked JSON text. It may be given in the wrapping of OpenAI's response_format."""
    value = _read_json(given)
    if isinstance(value, dict) and value.get("type") == "json_schema":
        value = value.get("json_schema", value)
    if isinstance(value, dict) and "name" in value and isinstance(value.get("schema"), dict):
        value = value["schema"]
    _check_schema(value, "the schema")
    return json.dumps(value, ensure_ascii=False)


def tools(given: str) -> str:
    """Tools as the JSON text of OpenAI's array. They may be given as a list, as one tool, or under a "tools" key."""
    value = _read_json(given)
    if isinstance(value, dict):
        value = value.get("tools", [value])
    if not isinstance(value, list):
        raise ValueError("needs a list of tools")
    openai_tools = [_openai_tool(tool, number) for number, tool in enumerate(value, start=1)]
    names = [tool["function"]["name"] for tool in openai_tools]
    if len(set(names)) < len(names):
        repeated = max(names, key=names.count)
        raise ValueError(f"has two tools named {repeated:.60}")
    return json.dumps(openai_tools, ensure_ascii=False)


def grammar(given: str) -> str:
    """A grammar's text, ending in one newline."""
    is_inline = "\n" in given or "::=" in given
    text = given if is_inline else _read_file(given)
    if not text.strip():
        raise ValueError("is empty")
    return text.rstrip("\n") + "\n"


def _read_file(name: str) -> str:
    try:
        return read_text(Path(os.path.expanduser(name)), _SIZE_LIMIT)
    except InputError as error:
        raise ValueError(f"takes its text or a file, and {error}") from None


def _read_json(given: str) -> Any:
    """The value of a JSON text, or of the JSON file that it names."""
    if len(given) > _SIZE_LIMIT:
        raise ValueError("is over the limit of 1 MiB")
    is_inline = given.lstrip().startswith(("{", "["))
    text = given if is_inline else _read_file(given)
    try:
        value = json.loads(text, object_hook=_without_null_description)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and lone surrogates
    except (json.JSONDecodeError, RecursionError, UnicodeEncodeError) as error:
        place = "" if is_inline else f" in {given}"
        raise ValueError(f"needs valid JSON{place}: {error}") from None
    return value


def _without_null_description(table: dict[str, Any]) -> dict[str, Any]:
    """Drop `"description": null`, which schema generators write although it is no valid schema."""
    return {key: value for key, value in table.items() if value is not None or key != "description"}


def _check_schema(value: Any, label: str) -> None:
    """Refuse a value that is not a valid JSON schema. `label` names it in the error."""
    if not isinstance(value, dict):
        raise ValueError(f"needs a JSON object as {label}")
    _check_schema_text(json.dumps(value), label)


@lru_cache(maxsize=512)  # an agent sends the same tools with every request
def _check_schema_text(text: str, label: str) -> None:
    """Check a schema against the draft that it names, or else draft 2020-12."""
    import jsonschema

    try:
        value = json.loads(text)
        validator: Any = jsonschema.validators.validator_for(value, default=jsonschema.Draft202012Validator)
        validator.check_schema(value, format_checker=None)  # a pattern need not be one that Python reads
    except jsonschema.SchemaError as error:
        raise ValueError(f"has a fault in {label}, at {error.json_path}: {error.message:.160}") from None
    except (RecursionError, TypeError, AttributeError):
        raise ValueError(f"cannot read {label}: it is nested too deeply, or its $schema is no text") from None


def _openai_tool(tool: Any, number: int) -> dict[str, Any]:
    """A tool in OpenAI's shape, with the fields that templates take for granted.

    It may be given in that shape, or in Anthropic's or MCP's flat one.
    """
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if function is None or not isinstance(name, str) or not name:
        raise ValueError(f"needs a function with a name as tool {number}")

    parameters = _parameters(function)
    _check_schema(parameters, f"the parameters of {name:.60}")
    parameters = _with_root_resolved(parameters)
    complete = {
        "name": name,
        "description": function.get("description") or "",
        "parameters": {"type": "object", **parameters, "properties": parameters.get("properties", {})},
    }
    for key, value in function.items():
        if key not in complete and key not in _PARAMETER_KEYS and key != "type":
            complete[key] = value
    return {"type": "function", "function": complete}


def _parameters(function: dict[str, Any]) -> Any:
    for key in _PARAMETER_KEYS:
        if function.get(key):
            return function[key]
    return {}


def _with_root_resolved(parameters: dict[str, Any]) -> dict[str, Any]:
    """Replace a schema that only refers to one of its own definitions, as pydantic may write it, by that definition."""
    reference = parameters.get("$ref")
    if not isinstance(reference, str) or not reference.startswith(_DEFINITIONS):
        return parameters
    definitions = parameters.get("$defs", {})
    definition = definitions.get(reference.removeprefix(_DEFINITIONS))
    if not isinstance(definition, dict):
        return parameters
    return definition | {"$defs": definitions}
