"""The values in a tool call, in the spellings that models use: JSON, Python's, Gemma's, and text typed by a schema."""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

_STRING = re.compile(r"""<\|"\|>(?P<bare>.*?)<\|"\|>|(["'])((?:\\.|[^\\])*?)\2(?=\s*+(?:[,:)\]}]|\Z))""", re.DOTALL)
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\[nrtbf\\/'\"]")
_WORD, _KEY, _SPACE = re.compile(r"[\w.+-]+"), re.compile(r"""[^\s:=,"'{}()][^:=,{}()]*"""), re.compile(r"\s*")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_ELEMENT = re.compile(r"<(/?)([^<>\s]+)>")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_no_constant)


def loaded(text: str) -> Any:
    """Strict JSON. Any failure is a ValueError."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _unescaped(found: re.Match[str]) -> str:
    text = found[0]
    return chr(int(text[2:], 16)) if text[1] in "Ux" else "'" if text[1] == "'" else str(json.loads(f'"{text}"'))


def _skipped(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def literal(text: str, at: int = 0) -> tuple[Any, int]:
    """The value at `at` and its end. `(a=1)` is an object too, and keys need no quotes."""
    if found := _STRING.match(text, at := _skipped(text, at)):
        return found["bare"] if found["bare"] is not None else _ESCAPE.sub(_unescaped, found[3]), found.end()
    if found := _WORD.match(text, at):
        return loaded(_PYTHON.get(found[0], found[0])), found.end()
    if not (closer := _CLOSERS.get(text[at : at + 1])):
        raise ValueError(f"no value at character {at}")
    keys, values, at = list[str](), [], _skipped(text, at + 1)
    while not text.startswith(closer, at):
        if closer != "]":
            bare = None if _STRING.match(text, at) else _KEY.match(text, at)
            key, at = (bare[0].rstrip(), bare.end()) if bare else literal(text, at)
            if text[(at := _skipped(text, at)) : at + 1] not in (":", "="):
                raise ValueError(f"no value for {key}")
            keys.append(str(key))
            at += 1
        value, at = literal(text, at)
        values.append(value)
        if text.startswith(",", at := _skipped(text, at)):
            at = _skipped(text, at + 1)
        elif not text.startswith(closer, at):
            raise ValueError(f"no comma at character {at}")
    return values if closer == "]" else dict(zip(keys, values, strict=True)), at + 1


def kinds(schema: Any) -> set[str]:
    """The JSON types that a schema names."""
    if not isinstance(schema, dict):
        return set()
    named, choices = schema.get("type"), schema.get("enum") or [schema.get("const")]
    found = {*map(str, named)} if isinstance(named, list) else {str(named)} if named else set()
    found |= {"string"} if isinstance(choices, list) and all(isinstance(each, str) for each in choices) else set()
    others = (each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key])
    return found.union(*map(kinds, others))


def member(schema: Any, *path: str) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def followed(schema: Any, root: Any, depth: int = 6) -> Any:
    """The schema with what its local references lead to, as far as types go."""
    if not depth or not isinstance(schema, dict | list):
        return schema
    if isinstance(schema, list):
        return [followed(each, root, depth - 1) for each in schema]
    if isinstance(link := schema.get("$ref"), str) and isinstance(target := member(root, *link.split("/")[1:]), dict):
        return followed(target | {key: value for key, value in schema.items() if key != "$ref"}, root, depth - 1)
    return {key: followed(value, root, depth - 1) for key, value in schema.items()}


def typed(text: str, schema: Any) -> Any:
    """Text in a tag does not show whether 42 is a number. Where the schema does not say either, it is one."""
    wanted = kinds(schema)
    if wanted == {"string"} or (wanted == {"string", "null"} and text not in ("null", "None")):
        return text
    with suppress(ValueError):
        return loaded(text)
    with suppress(ValueError, RecursionError):
        value, end = literal(text)
        return text if text[end:].strip() else value
    return text


def nested(text: str, schema: Any) -> Any:
    """A value whose members are tags again, as MiniMax-M3 writes it. An array's are all `item`."""
    members, opened, depth, wanted = list[tuple[str, str]](), None, 0, kinds(schema)
    for tag in _ELEMENT.finditer(text) if text.startswith("<") and "string" not in wanted else ():
        if opened is None or tag[2] == opened[2]:
            opened, depth = opened or tag, depth + (-1 if tag[1] else 1)
            if not depth:
                members, opened = [*members, (tag[2], text[opened.end() : tag.start()])], None
    if not members and (text or not wanted & {"array", "object"}):
        return typed(text, schema)
    if "array" in wanted or ("object" not in wanted and all(key == "item" for key, _ in members)):
        return [nested(value, member(schema, "items")) for _, value in members]
    return {key: nested(value, member(schema, "properties", key)) for key, value in members}
