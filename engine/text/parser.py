"""The parts of a message, and the streaming parser that finds them in a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

THINK = "<think>", "</think>"
MARKERS = (
    THINK,
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
_OPENING = re.compile(rf"\s*({'|'.join(re.escape(start) for start, _ in MARKERS)})")


@dataclass(frozen=True)
class Text:
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Reasoning:
    text: str
    markers: tuple[str, str] | None = None  # as they were written; None if it came in a field of its own
    closed: bool = True

    def __str__(self) -> str:
        start, end = self.markers or THINK
        return start + self.text + end * self.closed


Part = Text | Reasoning


def is_apart(part: Part) -> bool:
    return isinstance(part, Reasoning) and not part.markers


def parse(text: str, parts: tuple[Part, ...] = (), told: str | None = None) -> tuple[Part, ...]:
    """The parts of a reply once `text` has followed `parts`. Where a stream is cut makes no difference.

    Reasoning counts only at the start of a reply. Text that a server has `told` the part of is not searched.
    """
    *before, last = parts or (Text(""),)
    if isinstance(last, Reasoning) and not last.closed:
        end, whole = (last.markers or THINK)[1], last.text + text
        if told == "text":
            return (*before, replace(last, closed=True), Text(text.removeprefix(end)))
        if told or (at := whole.find(end, max(0, len(last.text) - len(end)))) < 0:
            return (*before, replace(last, text=whole))
        return parse(whole[at + len(end) :], (*before, replace(last, text=whole[:at], closed=True)))
    if told == "reasoning":
        return (*parts, Reasoning(text.removeprefix(THINK[0]), closed=False))
    if not text or isinstance(last, Reasoning):
        return (*parts, Text(text)) if text else parts
    whole = last.text + text
    if not (before or told) and (found := _OPENING.match(whole)):
        return parse(whole[found.end() :], (Reasoning("", (found[0], dict(MARKERS)[found[1]]), False),))
    return (*before, Text(whole))


def spell(parts: Sequence[Part]) -> str:
    """Parts as one text. A newline keeps two texts apart, as llama-server and vLLM do."""
    return "".join("\n" * (type(a) is type(b) is Text) + str(b) for a, b in pairwise([None, *parts]))


class Parts(NamedTuple):
    reasoning: str
    answer: str
    open: bool = False  # the reasoning has not ended yet


def split(text: str | Sequence[Part], opened: bool = False) -> Parts:
    """A reply's reasoning and its answer. `opened` says that the template already began the reasoning."""
    if isinstance(text, str):
        start = next((start for start, end in MARKERS if end in text), THINK[0])
        text = parse(start * (opened and not _OPENING.match(text)) + text)
    thoughts, answer = [p for p in text if isinstance(p, Reasoning)], spell([p for p in text if isinstance(p, Text)])
    if not thoughts:
        return Parts("", answer)
    return Parts("\n".join(part.text.strip() for part in thoughts), answer.lstrip(), not thoughts[-1].closed)


def opener(prompt: str) -> str:
    """The marker that a prompt leaves open at its end, if any."""
    return next((start for start, _ in MARKERS if prompt.rstrip().endswith(start)), "")
