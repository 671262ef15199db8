"""Reading the body of one tool call: its arguments, and in some formats its name and id.

`CallMarkers` shows the five syntaxes. Whichever the model writes, the arguments come out as JSON. A body that does not
parse keeps its raw text, so that a detector can show what is wrong with it.
"""

import re
from bisect import bisect_left
from functools import lru_cache
from typing import Any, NamedTuple

from tokenglass.engine.markers import NEVER_MATCHES, SHORTEST_TAG, CallMarkers, first_tag_end, pieces
from tokenglass.engine.text.call_patterns import SPACE, any_marker, marker_pattern
from tokenglass.engine.text.literals import STRICT_JSON, member, parse_json, read_literal, to_json
from tokenglass.engine.text.schema_types import nested_value, resolve_references, typed_value

# What models call the two fields of a call that is a JSON object.
_NAME_KEYS = ("name", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
NAME_FIELD = rf'"(?:{"|".join(_NAME_KEYS)})"\s*:\s*'
ARGUMENTS_FIELD = rf'"(?:{"|".join(_ARGUMENTS_KEYS)})"\s*:\s*'

_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


class Body(NamedTuple):
    """A call's body, once it has been read."""

    arguments: str
    end: int  # the index in the text at which the body ends
    closed: bool  # False if the text ends inside the body
    name: str = ""  # empty where the marker before the body has it
    id: str = ""


class _ArgumentTags(NamedTuple):
    """The tags around one argument, in the `tags` syntax."""

    opening: re.Pattern[str]  # captures the argument's `key`
    closing: str  # may hold {key}


class BodyParser:
    """Reads the bodies of calls in one format."""

    def __init__(self, calling: CallMarkers) -> None:
        self._syntax = calling.syntax
        self._name_is_key = not calling.keys[0]  # as in {"save": {"text": "a"}}
        self._functions = {tool["function"]["name"]: tool["function"] for tool in parse_json(calling.tools)}

        after_body = [calling.last, *calling.nexts]
        first_pieces = [pieces(marker.strip())[0] for marker in after_body if marker.strip()]
        closing_tags = [re.escape(piece) for piece in first_pieces if len(piece) >= SHORTEST_TAG]
        self._closing_tag = re.compile("|".join(closing_tags) or NEVER_MATCHES)  # ends a body that does not parse
        self._arguments_end = any_marker(marker[: first_tag_end(marker)] for marker in after_body)

        self._argument_start = any_marker([calling.string[0], calling.other[0]])
        self._string_tags = _argument_tags(*calling.string)
        self._other_tags = _argument_tags(*calling.other)
        self._tags_tell_type = calling.string != calling.other

    def read(self, text: str, start: int, name: str) -> Body:
        """Read the body that begins at `start`. `name` is the tool's, if the marker before the body gave it."""
        if self._syntax == "tags":
            return self._read_tags(text, start, member(self._functions, name, "parameters"))
        try:
            if self._syntax in ("python", "gemma"):
                value, end = read_literal(text, start)
            else:
                value, end = STRICT_JSON.raw_decode(text, start)
        except (ValueError, RecursionError):
            return self._read_unparsed(text, start)
        if self._syntax == "object":
            return self._from_object(value, end)
        return Body(to_json(value), end, closed=True)

    def _from_object(self, call: dict[str, Any], end: int) -> Body:
        """Take the name, the arguments and the id out of a call that is one JSON object."""
        if self._name_is_key and len(call) == 1:
            [(name, arguments)] = call.items()
            return Body(to_json(arguments), end, closed=True, name=name)
        function = call["function"] if isinstance(call.get("function"), dict) else call
        name = _first_value(function, _NAME_KEYS, default="")
        arguments = _first_value(function, _ARGUMENTS_KEYS, default={})
        return Body(to_json(arguments), end, closed=True, name=_escaped(name), id=_escaped(call.get("id", "")))

    def _read_unparsed(self, text: str, start: int) -> Body:
        """Keep the raw text of a body that does not parse. It is wrong if a tag closes it, and else only cut short."""
        end = self._unparsed_end(text, start)
        closed = end < len(text)
        raw = text[start:end].rstrip() if closed else text[start:]
        if self._syntax != "object":
            return Body(raw, end, closed)

        if self._name_is_key:
            name = re.search(r'"([^"]*)"\s*:', raw)
            arguments_key = name
        else:
            name = re.search(rf'{NAME_FIELD}"([^"]*)"', raw)
            arguments_key = re.search(ARGUMENTS_FIELD, raw)
        arguments = raw[arguments_key.end() :].strip() if arguments_key else ""
        if closed and _looks_sound(arguments):
            arguments = raw  # a fault outside the arguments must not pass for a good call
        return Body(arguments, end, closed, name=name[1] if name else "")

    def _unparsed_end(self, text: str, start: int) -> int:
        """Where a body that does not parse ends: at a closing tag outside its strings, or one that ends the reply."""
        tags = list(self._closing_tag.finditer(text, start))
        for tag in tags:
            if not _ends_inside_string(text[start : tag.start()]):
                return tag.start()
        for tag in tags:
            if not text[tag.end() :].strip():
                return tag.start()
        return len(text)

    def _read_tags(self, text: str, at: int, parameters: Any) -> Body:
        """Read arguments that each stand in tags. `parameters` is the tool's schema, if the tool is known."""
        values: dict[str, Any] = {}
        while True:
            tags = self._string_tags if self._string_tags.opening.match(text, at) else self._other_tags
            opening = tags.opening.match(text, at)
            if not opening:
                break
            key = opening["key"]
            schema = resolve_references(member(parameters, "properties", key), parameters)
            closing = self._find_closing(text, opening.end(), tags, key)
            if not closing:
                values[key] = self._argument_value(text[opening.end() :], tags, schema)
                return Body(to_json(values), len(text), closed=False)
            raw = text[opening.end() : closing.start()]
            values[key] = self._argument_value(raw.removesuffix(_leading_space(tags.closing)), tags, schema)
            at = closing.end()

        if self._arguments_end.match(text, at):
            return Body(to_json(values), at, closed=True)
        later_end = self._arguments_end.search(text, at)
        if later_end:  # what stands before it is no argument, so the call is wrong
            return Body(text[at : later_end.start()], later_end.start(), closed=True)
        return Body(to_json(values), len(text), closed=False)

    def _argument_value(self, raw: str, tags: _ArgumentTags, schema: Any) -> Any:
        """The value that the text between an argument's tags stands for."""
        cdata = _CDATA.fullmatch(raw)
        if cdata:
            raw = cdata[1]
        if self._tags_tell_type:
            return raw if tags is self._string_tags else typed_value(raw, schema=None)
        if "{key}" in tags.closing:  # tags that are named after their keys can nest
            tag_prefix = tags.closing.partition("</{key}")[0]
            return nested_value(raw.replace(tag_prefix, ""), schema)
        return typed_value(raw, schema)

    def _find_closing(self, text: str, start: int, tags: _ArgumentTags, key: str) -> re.Match[str] | None:
        """Find the tag that closes the value that begins at `start`.

        Nothing is escaped in a value, so it may hold its own closing tag. The real one is followed by more of the call
        or is the last in the text, and by preference it comes after the value has closed every tag that it opened.
        """
        closings = list(_tag_pattern(tags.closing.replace("{key}", key)).finditer(text, start))
        if not closings:
            return None
        if len(closings) == 1:
            return closings[0]

        opening = _tag_pattern(f"<{key}>") if "{key}" in tags.closing else self._argument_start
        opening_positions = [match.start() for match in opening.finditer(text, start)]
        unbalanced = []
        for closed_before, closing in enumerate(closings):
            if not self._call_goes_on(text, closing.end()) and closing is not closings[-1]:
                continue
            opened_before = bisect_left(opening_positions, closing.start())
            if opened_before <= closed_before:
                return closing
            unbalanced.append(closing)
        return unbalanced[0]

    def _call_goes_on(self, text: str, at: int) -> bool:
        """Whether another argument, or the end of the arguments, stands at this index."""
        return bool(self._argument_start.match(text, at) or self._arguments_end.match(text, at))


def _argument_tags(opening: str, closing: str) -> _ArgumentTags:
    """After the opening tag, only the template's own whitespace is skipped. Any more belongs to the value."""
    trailing_space = opening[len(opening.rstrip()) :]
    pattern = f"{SPACE}{marker_pattern(opening)}(?:{re.escape(trailing_space)})?"
    return _ArgumentTags(re.compile(pattern), closing)


@lru_cache(maxsize=256)
def _tag_pattern(tag: str) -> re.Pattern[str]:
    return re.compile(marker_pattern(tag.strip()))


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _first_value(record: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    for key in keys:
        if key in record:
            return record[key]
    return default


def _escaped(value: object) -> str:
    """The value as it would stand between the quotes of a JSON string."""
    return to_json(str(value))[1:-1]


def _ends_inside_string(text: str) -> bool:
    without_escapes = re.sub(r"\\.", "", text)
    return without_escapes.count('"') % 2 == 1


def _looks_sound(arguments: str) -> bool:
    """Whether nothing in these arguments shows a fault: they are empty, or JSON other than null."""
    try:
        return not arguments or parse_json(arguments) is not None
    except ValueError:
        return False
