"""Finding the tool calls in a reply, which may be cut anywhere."""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from tokenglass.engine.markers import Calling, first_tag, pieces
from tokenglass.engine.text.literals import DECODER, dumped, followed, literal, loaded, member, nested, typed

PLACE = re.compile(r"(\{(?:name|id|key|any)\})")
NAME_KEYS, ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_HOLDS = {"name": r"[\w.:/-]{1,128}", "id": r"[\w.:-]{1,128}", "key": r'(?!/)[^<>"\n]{1,128}?', "any": r"\w{1,16}"}
_NAME, _ARGUMENTS = (rf'"(?:{"|".join(keys)})"\s*:\s*' for keys in (NAME_KEYS, ARGUMENT_KEYS))
_BARE = re.compile(rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?{_NAME}"[\w.:/-]+"\s*,\s*{_ARGUMENTS}')
_FENCE = re.compile(r"^[ \t]{0,12}(?:```|~~~)", re.MULTILINE)
_TICKS = re.compile("(?<!`)`{1,2}(?!`)")
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, unless the model wrote something else
    id: str = ""
    text: str = ""  # as it was written, with its markers; empty if it came in a field of its own
    closed: bool = True

    def __str__(self) -> str:
        return self.text

    def as_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    @property
    def values(self) -> dict[str, Any] | None:
        """The arguments, if they are a JSON object."""
        with suppress(ValueError):
            return found if isinstance(found := loaded(self.arguments or "{}"), dict) else None
        return None


def short_id(seed: object) -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return hashlib.sha256(repr(seed).encode()).hexdigest()[:9]


def _pattern(marker: str, whole: int | None = None) -> str:
    """The marker, with any whitespace between its tags. After `whole` characters of it, the text may end instead."""
    parts, named = [], set[str]()
    for unit in re.finditer(rf"{PLACE.pattern}|\s+|.", marker.rstrip(), re.DOTALL):
        text, before = re.escape(unit[0]), marker[: unit.start()]
        if unit[1]:
            kind = unit[1][1:-1]
            text = f"(?:{_HOLDS[kind]})" if kind in named else f"(?P<{kind}>{_HOLDS[kind]})"
            named.add(kind)
        elif unit[0].isspace():
            parts += [r"\s*+"] * bool(before)
            continue
        parts += [r"\s*+"] * bool(before.strip() and (unit[0] in "<[" or before[-1] in ">]"))
        parts.append(text if whole is None or unit.start() < whole else rf"(?:{text}|\Z)")
    return "".join(parts)


def _any(markers: Iterable[str], whole: int | None = None) -> re.Pattern[str]:
    unnamed = (re.sub(r"\(\?P<\w+>", "(?:", _pattern(marker, whole)) for marker in markers if marker.strip())
    return re.compile(rf"\s*+(?:{'|'.join(unnamed) or '(?!)'})")


@lru_cache(maxsize=256)
def _closer(marker: str) -> re.Pattern[str]:
    return re.compile(_pattern(marker.strip()))


class _Body(NamedTuple):
    arguments: str
    end: int
    closed: bool
    name: str = ""
    id: str = ""


class _Reader:
    def __init__(self, calling: Calling) -> None:
        self.calling, self.schemas = calling, {t["function"]["name"]: t["function"] for t in loaded(calling.tools)}
        follows = {"object": r"\s*+(?=\{|\Z)", "tags": ""}.get(calling.syntax, r"\s*+")
        self.firsts = [  # one that begins like ordinary text counts only at the start of the answer
            (re.compile(_pattern(each, first_tag(each)) + follows), bool(re.match(r"\s*(\w*=|\{|$)", each)))
            for each in calling.firsts
        ]
        self.nexts = [re.compile(rf"\s*+{_pattern(each, 0)}{follows}") for each in calling.nexts]
        closers = [pieces(each.strip())[0] for each in (calling.last, *calling.nexts) if each.strip()]
        self.last = _any([calling.last, *pieces(calling.last.strip())[:1]], 0)
        # Where a body that does not parse has ended.
        self.marked = re.compile("|".join(re.escape(each) for each in closers if len(each) > 2) or "(?!)")
        self.ending = _any(each[: first_tag(each)] for each in (calling.last, *calling.nexts))
        self.opens = [
            (re.compile(rf"\s*+{_pattern(start)}(?:{re.escape(start[len(start.rstrip()) :])})?"), end)
            for start, end in dict.fromkeys((calling.string, calling.other))
        ]
        self.open = _any((calling.string[0], calling.other[0]))

    def opening(self, text: str, at: int, anchored: bool) -> re.Match[str] | None:
        found = []
        for pattern, plain in self.firsts:
            if not plain:
                head = next((m for m in pattern.finditer(text, at) if not _quoted(text, at, m.start())), None)
                word = head and head.end() == len(text) and re.search(r"\w \Z", text[head.start() - 2 : head.start()])
                found += [] if word else [head]  # a sentence may end with the marker
            elif anchored and not at and (head := pattern.match(text, len(text) - len(text.lstrip()))):
                follows = (
                    _BARE.match(text, head.end())
                    if not head[0].strip()
                    else text[head.end() :].lstrip()[:1] in ("{", "<")
                )
                found += [head] if follows or (head.end() == len(text) and "<" in head[0]) else []
        return min(filter(None, found), key=lambda head: (head.start(), -head.end()), default=None)

    def body(self, text: str, at: int, name: str) -> _Body:
        if self.calling.syntax == "tags":
            return self._tags(text, at, member(self.schemas, name, "parameters"))
        try:
            value, end = (literal if self.calling.syntax in ("python", "gemma") else DECODER.raw_decode)(text, at)
        except (ValueError, RecursionError):
            return self._unparsed(text, at)
        if self.calling.syntax != "object":
            return _Body(dumped(value), end, True)
        if not self.calling.keys[0] and len(value) == 1:
            return _Body(dumped(*value.values()), end, True, *value)
        inner = value["function"] if isinstance(value.get("function"), dict) else value
        name = next((str(inner[key]) for key in NAME_KEYS if key in inner), "")
        arguments: Any = next((inner[key] for key in ARGUMENT_KEYS if key in inner), {})
        return _Body(dumped(arguments), end, True, dumped(name)[1:-1], dumped(str(value.get("id", "")))[1:-1])

    def _unparsed(self, text: str, at: int) -> _Body:
        """It is cut short, or wrong. Only a marker that is outside its strings, or ends the reply, tells which."""
        ends = list(self.marked.finditer(text, at))
        outside = (m for m in ends if re.sub(r"\\.", "", text[at : m.start()]).count('"') % 2 == 0)
        end = next((m.start() for m in (*outside, *(m for m in ends if not text[m.end() :].strip()))), len(text))
        raw, name = text[at:end].rstrip() if end < len(text) else text[at:], None
        if self.calling.syntax == "object":
            name = re.search(rf'{_NAME}"([^"]*)"' if self.calling.keys[0] else r'"([^"]*)"\s*:', raw)
            start = re.search(_ARGUMENTS, raw) if self.calling.keys[0] else name
            inner = raw[start.end() :].strip() if start else ""
            with suppress(ValueError):  # a fault outside the arguments must not pass for a good call
                inner = raw if end < len(text) and loaded(inner or "0") is not None else inner
            raw = inner
        return _Body(raw, end, end < len(text), name[1] if name else "")

    def _tags(self, text: str, at: int, parameters: Any) -> _Body:
        values: dict[str, Any] = {}
        while found := next(((m, end) for start, end in self.opens if (m := start.match(text, at))), None):
            key, start, close = found[0]["key"], found[0].end(), found[1]
            end = self._value_end(text, start, close.replace("{key}", key), key if "{key}" in close else None)
            raw, schema = (
                text[start : end.start() if end else None],
                followed(member(parameters, "properties", key), parameters),
            )
            raw = raw.removesuffix(close[: len(close) - len(close.lstrip())]) if end else raw
            raw = wrapped[1] if (wrapped := _CDATA.fullmatch(raw)) else raw
            if len(self.opens) > 1:  # the tag tells
                values[key] = raw if found[0].re is self.opens[0][0] else typed(raw, None)
            elif "{key}" in close:
                values[key] = nested(raw.replace(close.partition("</{key}")[0], ""), schema)
            else:
                values[key] = typed(raw, schema)
            if not end:
                return _Body(dumped(values), len(text), False)
            at = end.end()
        if self.ending.match(text, at):
            return _Body(dumped(values), at, True)
        if late := self.ending.search(text, at):
            return _Body(text[at : late.start()], late.start(), True)
        return _Body(dumped(values), len(text), False)

    def _value_end(self, text: str, start: int, close: str, key: str | None) -> re.Match[str] | None:
        """Nothing is escaped in a value, so it may hold its own closing tag. The real one is followed by more of the
        call, and by preference closes as many tags as the value opened."""
        ends = list(_closer(close).finditer(text, start))
        opened = _closer(f"<{key}>") if key else self.open
        starts = [found.start() for found in opened.finditer(text, start)] if ends[1:] else []
        fitting = [
            (count, end)
            for count, end in enumerate(ends)
            if self.open.match(text, end.end()) or self.ending.match(text, end.end()) or count == len(ends) - 1
        ]
        balanced = (end for count, end in fitting if bisect_left(starts, end.start()) <= count)
        return next(balanced, fitting[0][1] if fitting else None)


_reader = lru_cache(maxsize=8)(_Reader)


def _quoted(text: str, start: int, at: int) -> bool:
    """Whether the reply only shows a marker: in a block of code, or after a backtick that is open on its line."""
    line = text[max(start, text.rfind("\n", 0, at) + 1) : at]
    return len(_FENCE.findall(text, start, at)) % 2 == 1 or len(_TICKS.findall(line)) % 2 == 1


def read(text: str, calling: Calling, anchored: bool = True) -> list[str | ToolCall]:
    """An answer as its texts and its calls, which together spell it. `anchored` says that no lead came before it."""
    reader, found, at = _reader(calling), list[str | ToolCall](), 0
    while head := reader.opening(text, at, anchored):
        if (before := text[at : head.start()]).strip():
            found, at = [*found, before], head.start()
        while head:
            given = head.groupdict()
            body = reader.body(text, head.end(), given.get("name") or "")
            name, own = body.name or given.get("name") or "", body.id or given.get("id")
            head = next(filter(None, (each.match(text, body.end) for each in reader.nexts)), None)
            if head and head.end() == len(text) and not head.groupdict().get("name"):  # perhaps only the end
                head, end = None, len(text)
            else:
                end = last.end() if not head and (last := reader.last.match(text, body.end)) else body.end
            call = ToolCall(
                name, body.arguments, own or short_id((calling.salt, len(found))), text[at:end], body.closed
            )
            found, at = [*found, call], end
        if not text[at:].strip():
            return [*found[:-1], replace(call, text=call.text + text[at:])]
    return [*found, text[at:]]
