"""How the prompt of the GGUF's template differs from that of the original's, for the same messages.

Whitespace inside a message, and the indentation of its first line, are the message's own. All other whitespace is the
template's, including the blank lines and trailing spaces around a message, which many templates trim.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from tokenglass.engine import Message
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import Reasoning, Text, ToolResult

_INDENTATION = re.compile(r"\s*?^((?:\t| [ \t])[ \t]*)\S", re.MULTILINE)
_LONGEST_COINCIDENCE = 24  # characters of a text that a prompt may have by chance
_MESSAGE_NAMES = {
    "system": "a system message",
    "user": "a user's message",
    "assistant": "an earlier reply",
    "tool": "a tool's result",
}


class Change(IntEnum):
    """What differs. A later one says more, and takes precedence."""

    WHITESPACE = 1  # only the template's own
    WORDING = 2  # the template's own words or markers
    REFUSAL = 3  # the GGUF's template raises an error
    CONTENT = 4  # a text that the original's template shows is lost or altered


class PromptDifference(NamedTuple):
    change: Change
    description: str  # goes on from the template's name, as in "leaves out a system message"; it quotes nothing


def prompt_difference(messages: Sequence[Message], actual: str | None, expected: str) -> PromptDifference | None:
    """Say how `actual` differs from the original's prompt, if it does. It is None if the template refused."""
    if actual == expected:
        return None
    if actual is None:
        return PromptDifference(Change.REFUSAL, "raises an error")
    for name, text in _named_texts(messages):
        damage = _damage(name, text, actual, expected)
        if damage:
            return PromptDifference(Change.CONTENT, damage)
    if _without_whitespace(actual) == _without_whitespace(expected):
        return PromptDifference(Change.WHITESPACE, "differs only in whitespace")
    return PromptDifference(Change.WORDING, "differs")


def _named_texts(messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
    """Each text in the messages, after what a description calls it."""
    for message in messages:
        for part in message.parts:
            if isinstance(part, Text | ToolResult):
                yield _MESSAGE_NAMES[message.role], part.text
            elif isinstance(part, Reasoning):
                yield "earlier reasoning", part.text
            elif isinstance(part, ToolCall):
                for value in (part.values or {}).values():
                    if isinstance(value, str):
                        yield "a tool call's argument", value


def _damage(name: str, text: str, actual: str, expected: str) -> str | None:
    """Say what the GGUF's template does to a text that the original's shows intact."""
    trimmed = text.strip()
    if not _shows(expected, trimmed):
        return None
    if _shows(actual, trimmed):
        indentation = _INDENTATION.match(text)
        if indentation and _shows(expected, indentation[1] + trimmed) and not _shows(actual, indentation[1] + trimmed):
            return f"trims the indentation from the first line of {name}"
        return None
    if _shows_but_for_whitespace(actual, trimmed):
        return f"changes the indentation or spacing inside {name}"
    return _describe_loss(name, trimmed, actual, shortfall=len(expected) - len(actual))


def _describe_loss(name: str, text: str, prompt: str, shortfall: int) -> str:
    """Say which part of the text the prompt lacks. `shortfall` is by how much it is shorter than the original's."""
    head = _longest_kept(len(text), lambda length: _shows(prompt, text[:length]))
    tail = _longest_kept(len(text) - head, lambda length: _shows(prompt, text[-length:]))
    between = len(text) - head - tail
    was_replaced = between == 0 or shortfall < between / 2
    if was_replaced:
        return f"alters the text of {name}"
    if head and tail:
        return f"cuts the middle out of {name}, after {head:,} characters"
    if head:
        return f"cuts {name} at {head:,} characters"
    if tail:
        return f"cuts {name} to its last {tail:,} characters"
    return f"leaves out {name}"


def _longest_kept(limit: int, is_kept: Callable[[int], bool]) -> int:
    """The greatest length up to `limit` that is kept, or 0 if that is so short as to be a coincidence."""
    longest = bisect_left(range(1, limit + 1), True, key=lambda length: not is_kept(length))
    return longest if longest > _LONGEST_COINCIDENCE else 0


def _spellings(text: str) -> set[str]:
    """The text as it is, and as it stands inside a JSON string, where some templates put results and arguments."""
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _shows(prompt: str, text: str) -> bool:
    return any(spelling in prompt for spelling in _spellings(text))


def _shows_but_for_whitespace(prompt: str, text: str) -> bool:
    bare_prompt = _without_whitespace(prompt)
    spellings = _spellings(text) | _spellings(_without_whitespace(text))
    return any(_without_whitespace(spelling) in bare_prompt for spelling in spellings)


def _without_whitespace(text: str) -> str:
    return "".join(text.split())
