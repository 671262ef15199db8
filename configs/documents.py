"""The settings for tools and structured output. Each is kept as its text, so that a trace does not need its file."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenglass.configs.errors import InputError
from tokenglass.configs.files import MIB, read_text


def _file(name: str) -> str:
    try:
        return read_text(Path(os.path.expanduser(name)), MIB)
    except InputError as error:
        raise ValueError(f"takes its text or a file, and {error}") from None


def _without_blanks(table: dict[str, Any]) -> dict[str, Any]:
    """Generators write `"description": null`, which is no valid schema."""
    return {key: value for key, value in table.items() if value is not None or key != "description"}


def _json(given: str) -> Any:
    inline = given.lstrip().startswith(("{", "["))
    if len(given) > MIB:
        raise ValueError("is over the limit of 1 MiB")
    try:
        value = json.loads(given if inline else _file(given), object_hook=_without_blanks)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (json.JSONDecodeError, RecursionError, UnicodeEncodeError) as error:
        raise ValueError(f"needs valid JSON{'' if inline else f' in {given}'}: {error}") from None
    return value


def _checked(schema: Any, whose: str) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError(f"needs a JSON object as {whose}")
    _check_schema(json.dumps(schema), whose)
    return schema


@lru_cache(maxsize=512)  # an agent sends the same tools with every request
def _check_schema(text: str, whose: str) -> None:
    import jsonschema

    try:
        schema = json.loads(text)
        kind: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema, format_checker=None)  # a pattern need not be one that Python reads
    except jsonschema.SchemaError as error:
        raise ValueError(f"has a fault in {whose}, at {error.json_path}: {error.message:.160}") from None
    except (RecursionError, TypeError, AttributeError):
        raise ValueError(f"cannot read {whose}: it is nested too deeply, or its $schema is no text") from None


def schema(given: str) -> str:
    """It may still be in the wrapping of OpenAI's response_format."""
    value = _json(given)
    if isinstance(value, dict) and value.get("type") == "json_schema":
        value = value.get("json_schema", value)
    if isinstance(value, dict) and "name" in value and isinstance(value.get("schema"), dict):
        value = value["schema"]
    return json.dumps(_checked(value, "the schema"), ensure_ascii=False)


def _tool(number: int, item: Any) -> dict[str, Any]:
    """Anthropic's and MCP's flat shapes become OpenAI's, with the fields that templates take for granted."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise ValueError(f"needs a function with a name as tool {number}")
    keys = ("parameters", "input_schema", "inputSchema")
    parameters = _checked(next(filter(None, map(function.get, keys)), {}), f"the parameters of {name:.60}")
    if isinstance(link := parameters.get("$ref"), str) and link.startswith("#/$defs/"):  # as pydantic may write it
        target = parameters.get("$defs", {}).get(link.removeprefix("#/$defs/"))
        parameters = target | {"$defs": parameters["$defs"]} if isinstance(target, dict) else parameters
    whole = {"name": name, "description": function.get("description") or ""}
    whole["parameters"] = {"type": "object", **parameters, "properties": parameters.get("properties", {})}
    rest = {key: value for key, value in function.items() if key not in (*whole, *keys, "type")}
    return {"type": "function", "function": whole | rest}


def tools(given: str) -> str:
    value = _json(given)
    items = value.get("tools", [value]) if isinstance(value, dict) else value
    if not isinstance(items, list):
        raise ValueError("needs a list of tools")
    found = [_tool(number, item) for number, item in enumerate(items, 1)]
    names = [each["function"]["name"] for each in found]
    if len({*names}) < len(names):
        raise ValueError(f"has two tools named {max(names, key=names.count):.60}")
    return json.dumps(found, ensure_ascii=False)


def grammar(given: str) -> str:
    text = given if "\n" in given or "::=" in given else _file(given)
    if not text.strip():
        raise ValueError("is empty")
    return text.rstrip("\n") + "\n"
