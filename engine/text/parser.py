"""The parts of a message, and the streaming parser that finds them in a reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from tokenglass.engine.markers import MARKERS, PLAIN, THINK, Framing, starts_of
from tokenglass.engine.text import calls
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image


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


@dataclass(frozen=True)
class Markup:
    """What opens or closes an answer, such as gpt-oss's final channel. It is neither shown nor a leak."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ToolResult:
    text: str
    id: str = ""  # of its call
    name: str = ""  # of its tool, if that was given

    def __str__(self) -> str:
        return self.text


Part = Text | Reasoning | Markup | ToolCall | ToolResult | Image


def is_apart(part: Part) -> bool:
    return isinstance(part, Reasoning) and not part.markers


def parse(
    text: str, parts: tuple[Part, ...] = (), told: str | None = None, framing: Framing = PLAIN
) -> tuple[Part, ...]:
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
        return parse(whole[at + len(end) :], (*before, replace(last, text=whole[:at], closed=True)), None, framing)
    if told == "reasoning":
        return (*parts, Reasoning(text.removeprefix(THINK[0]), closed=False))
    if not text:
        return parts
    settled = max((at + 1 for at, part in enumerate(parts) if isinstance(part, Reasoning)), default=0)
    done, whole = parts[:settled], spell(parts[settled:]) + text
    if told:
        return (*done, Text(whole))
    if (framing.lead or not done) and (found := framing.opening.match(whole)):  # in channels, it may reason again
        opened = Reasoning("", (found[0], framing.ends[found[1]]), closed=False)
        return parse(whole[found.end() :], (*done, opened), None, framing)
    found = framing.leading.match(whole)
    lead = found[0] if found else ""
    answer = calls.read(whole[len(lead) :], framing.calling, not lead) if framing.calling else [whole[len(lead) :]]
    if not found and answer == [whole] and whole.lstrip() in framing.unfinished:
        return (*done, Markup(whole))
    rest = [part for each in answer for part in (_closed(each, framing) if isinstance(each, str) else [each])]
    return (*done, *(part for part in (Markup(lead), *rest) if part.text))


def _closed(text: str, framing: Framing) -> list[Part]:
    tail = next((tail for tail in framing.tails if text.endswith(tail)), "")
    return [Text(text[: len(text) - len(tail)]), Markup(tail)]


def unmarked(parts: Sequence[Part]) -> str:
    """The text of the parts, with a space for each character of their markers and calls."""
    texts = []
    for part in parts:
        if isinstance(part, Reasoning):
            start, end = part.markers or THINK
            cut = 0 if part.closed else next((len(each) for each in starts_of(end) if part.text.endswith(each)), 0)
            texts.append((" " * len(start) + part.text[: len(part.text) - cut]).ljust(len(str(part))))
        else:
            texts.append(part.text if isinstance(part, Text) else " " * len(part.text))
    return "".join(texts)


def spell(parts: Sequence[Part]) -> str:
    """Parts as one text. A newline keeps two texts apart, as llama-server and vLLM do."""
    return "".join("\n" * (type(a) is type(b) in (Text, ToolResult)) + str(b) for a, b in pairwise([None, *parts]))


class Parts(NamedTuple):
    reasoning: str
    answer: str
    open: bool = False  # the reasoning has not ended yet


def split(text: str | Sequence[Part], opened: bool = False) -> Parts:
    """A reply's reasoning and its answer. `opened` says that the template already began the reasoning."""
    if isinstance(text, str):
        start = next((start for start, end in MARKERS if end in text), THINK[0])
        text = parse(start * (opened and not PLAIN.opening.match(text)) + text)
    thoughts, answer = (
        [p for p in text if isinstance(p, Reasoning)],
        spell([p for p in text if isinstance(p, Text | ToolResult)]),
    )
    answer = answer.rstrip() if any(isinstance(part, ToolCall) for part in text) else answer
    if not thoughts:
        return Parts("", answer.lstrip() if text and isinstance(text[0], Markup) else answer)
    return Parts("\n".join(part.text.strip() for part in thoughts), answer.lstrip(), not thoughts[-1].closed)


def opener(prompt: str, framing: Framing = PLAIN) -> str:
    """The marker that a prompt leaves open at its end, if any."""
    return max((start for start in framing.ends if prompt.rstrip().endswith(start)), key=len, default="")
