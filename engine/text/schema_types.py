"""Giving a type to an argument that is bare text in a tag, by the tool's JSON schema.

`<parameter=code>42</parameter>` does not show whether 42 is a number or a string. A schema here may be any JSON, since
the tools come from outside.
"""

import re
from contextlib import suppress
from typing import Any

from tokenglass.engine.text.literals import member, parse_json, read_literal

_REFERENCE_DEPTH = 6  # a schema may refer to itself, so references are followed only this far into it
_ELEMENT_TAG = re.compile(r"<(?P<closes>/?)(?P<name>[^<>\s]+)>")


def json_types(schema: Any) -> set[str]:
    """The JSON types that a schema names, in itself or in its alternatives."""
    if not isinstance(schema, dict):
        return set()
    types: set[str] = set()

    named = schema.get("type")
    if isinstance(named, list):
        types.update(map(str, named))
    elif named:
        types.add(str(named))

    choices = schema.get("enum") or [schema.get("const")]
    if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
        types.add("string")

    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            for alternative in schema[keyword]:
                types |= json_types(alternative)
    return types


def resolve_references(schema: Any, root: Any, depth: int = _REFERENCE_DEPTH) -> Any:
    """The schema with each `$ref` into `root` replaced by its target, deep enough to tell the types."""
    if depth == 0:
        return schema
    if isinstance(schema, list):
        return [resolve_references(item, root, depth - 1) for item in schema]
    if not isinstance(schema, dict):
        return schema

    reference = schema.get("$ref")
    if isinstance(reference, str):
        target = member(root, *reference.split("/")[1:])
        if isinstance(target, dict):
            siblings = {key: value for key, value in schema.items() if key != "$ref"}
            return resolve_references(target | siblings, root, depth - 1)
    return {key: resolve_references(value, root, depth - 1) for key, value in schema.items()}


def typed_value(text: str, schema: Any) -> Any:
    """The value that bare text stands for. Unless the schema asks for a string, text that parses as a value is one."""
    types = json_types(schema)
    if types == {"string"}:
        return text
    if types == {"string", "null"} and text not in ("null", "None"):
        return text
    with suppress(ValueError):
        return parse_json(text)
    with suppress(ValueError, RecursionError):
        value, end = read_literal(text)
        if not text[end:].strip():
            return value
    return text


def nested_value(text: str, schema: Any) -> Any:
    """The value of text whose members may be tags again, as MiniMax-M3 writes it.

    `<id>1</id><tag>a</tag>` is an object, and `<item>1</item><item>2</item>` is an array.
    """
    types = json_types(schema)
    may_have_members = text.startswith("<") and "string" not in types
    members = _outermost_elements(text) if may_have_members else []
    is_empty_container = not text and ("array" in types or "object" in types)
    if not members and not is_empty_container:
        return typed_value(text, schema)

    only_items = all(name == "item" for name, _ in members)
    if "array" in types or (only_items and "object" not in types):
        return [nested_value(content, member(schema, "items")) for _, content in members]
    return {name: nested_value(content, member(schema, "properties", name)) for name, content in members}


def _outermost_elements(text: str) -> list[tuple[str, str]]:
    """The name and the content of each element that stands in no other."""
    elements = []
    opening = None
    depth = 0  # counts only the tags that have the name of `opening`
    for tag in _ELEMENT_TAG.finditer(text):
        if opening is None:
            opening = tag
        if tag["name"] != opening["name"]:
            continue
        depth += -1 if tag["closes"] else 1
        if depth == 0:
            elements.append((tag["name"], text[opening.end() : tag.start()]))
            opening = None
    return elements
