"""A conversation as Markdown."""

import re
from collections.abc import Iterator
from typing import Any

from tokenglass.configs import SPECS, one_line, visible
from tokenglass.configs.schema import named
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import ENDED
from tokenglass.engine.text.parser import split

_ENDINGS = {"length": "it reached the token limit", "context": "the context was full", "loop": "it was looping"}
_FENCE = re.compile(r"^(\s*)(`{3,}|~{3,})(.*)$", re.MULTILINE)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&]", r"\\\g<0>", one_line(text))


def _closed(text: str) -> str:
    """A fence that is left open would swallow the rest of the file."""
    opened = indent = ""
    for space, fence, rest in _FENCE.findall(text):
        if not opened and not (fence[0] == "`" and "`" in rest):
            opened, indent = fence, space.rpartition("\n")[2]
        elif opened and fence.startswith(opened) and not rest.strip():
            opened = ""
    return f"{text.removesuffix(chr(10))}\n{indent}{opened}" if opened else text


def _origin(details: dict[str, Any]) -> str:
    values, usual = details.get("settings") or {}, ("temperature", "top_k", "top_p", "min_p")
    shown = [n for n in named("Sampling") if n in values and (n in usual or values[n] not in (SPECS[n].default, []))]
    settings = ", ".join(f"{name} {values[name]}" for name in shown)
    return " · ".join(filter(None, [details.get("label") or details.get("model"), settings]))


def _entry(entry: Entry, origin: str) -> Iterator[str]:
    thought, answer, _ = split(entry.parts)
    yield f"## {entry.role.title()}"
    yield from [f"*{_escaped(origin)}*"] * bool(origin)
    yield from (_fenced(f"Image: {image.label}") for image in entry.images)
    yield from [f"<details><summary>Reasoning</summary>\n\n{_closed(thought)}\n\n</details>"] * bool(thought)
    yield from [_fenced(answer) if entry.role == "tool" else _closed(answer)] * bool(answer or not entry.calls)
    yield from (_fenced(f"{call.name}({call.arguments})") for call in entry.calls)
    if entry.role == "assistant" and entry.details and (ending := entry.details.get("finish_reason")) not in ENDED:
        cause = "it failed" if entry.details.get("error") else _ENDINGS.get(str(ending), "it was stopped")
        yield f"*This reply was cut short: {cause}.*"


def markdown(title: str, system: str | None, entries: list[Entry]) -> str:
    """The model and the settings are named at the first reply, and wherever they change."""
    parts, last = [f"# {_escaped(title)}", *(["## System", _closed(system)] if system else [])], ""
    for entry in entries:
        origin = _origin(entry.details) if entry.role == "assistant" else ""
        parts += _entry(entry, origin * (origin != last))
        last = origin or last
    return visible("\n\n".join(parts).replace("\r\n", "\n")) + "\n"
