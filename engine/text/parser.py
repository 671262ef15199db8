"""The parts of a message, and the streaming parser that finds them in a reply.

`<think>Hm.</think>Yes.` has two parts, a Reasoning and a Text. Each part keeps its markers as they were written, so
`spell(parse(text))` is the text again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenglass.engine.markers import MARKERS, PLAIN, THINK, Framing, marker_prefixes
from tokenglass.engine.text.call_parser import find_calls
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image


@dataclass(frozen=True)
class Text:
    """What a message says to its reader."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Reasoning:
    """What a model wrote before its answer, without the markers around it."""

    text: str
    markers: tuple[str, str] | None = None  # its start and end as written; None if it came in a field of its own
    closed: bool = True  # False until its end marker has come

    def __str__(self) -> str:
        start, end = self.markers or THINK
        if self.closed:
            return start + self.text + end
        return start + self.text


@dataclass(frozen=True)
class Markup:
    """What opens or closes an answer, such as gpt-oss's final channel. It is not shown, and it is not a leak."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ToolResult:
    """What a tool answered to a call."""

    text: str
    id: str = ""  # of its call
    name: str = ""  # of its tool, if that was given

    def __str__(self) -> str:
        return self.text


Part = Text | Reasoning | Markup | ToolCall | ToolResult | Image


def is_field_reasoning(part: Part) -> bool:
    """Whether the part is reasoning that came in a field of its own, and not between markers in the text."""
    return isinstance(part, Reasoning) and not part.markers


def parse(
    text: str, parts: tuple[Part, ...] = (), server_part: str | None = None, framing: Framing = PLAIN
) -> tuple[Part, ...]:
    """The parts of a reply once `text` has followed `parts`. Where a stream is cut makes no difference.

    Reasoning counts only at the start of a reply, except where the answer has a lead: a model that writes in channels
    may reason again. `server_part` is "text" or "reasoning" if a server said which this text is, and then the text is
    not searched for markers.
    """
    if server_part:
        return _append_unsearched(text, parts, server_part)
    while True:
        reasoning = unclosed_reasoning(parts)
        if reasoning:
            reasoning, text = _continue_reasoning(reasoning, text)
            parts = (*parts[:-1], reasoning)
        if not text:
            return parts

        # New text can change the meaning of all that came since the reasoning, so that is parsed again.
        settled, unsettled = _split_after_reasoning(parts)
        text = unsettled + text
        may_reason = not settled or framing.lead
        start = framing.reasoning_start_pattern.match(text) if may_reason else None
        if not start:
            return (*settled, *_parse_answer(text, framing))
        markers = (start[0], framing.ends[start[1]])
        parts = (*settled, Reasoning("", markers, closed=False))
        text = text[start.end() :]


def unclosed_reasoning(parts: tuple[Part, ...]) -> Reasoning | None:
    """The reasoning that the reply is in the middle of, if any."""
    last = parts[-1] if parts else None
    if isinstance(last, Reasoning) and not last.closed:
        return last
    return None


def _continue_reasoning(reasoning: Reasoning, text: str) -> tuple[Reasoning, str]:
    """Add text to unclosed reasoning, up to its end marker. Return the reasoning and the text after that marker."""
    _, end = reasoning.markers or THINK
    whole = reasoning.text + text
    search_from = max(0, len(reasoning.text) - len(end))  # the marker may have begun in the earlier text
    at = whole.find(end, search_from)
    if at < 0:
        return replace(reasoning, text=whole), ""
    return replace(reasoning, text=whole[:at], closed=True), whole[at + len(end) :]


def _split_after_reasoning(parts: tuple[Part, ...]) -> tuple[tuple[Part, ...], str]:
    """The parts up to the end of the last reasoning, and those after it as one text."""
    settled = len(parts)
    while settled and not isinstance(parts[settled - 1], Reasoning):
        settled -= 1
    return parts[:settled], spell(parts[settled:])


def _append_unsearched(text: str, parts: tuple[Part, ...], server_part: str) -> tuple[Part, ...]:
    """Add text whose part a server has named. Where the part changes, the text begins with the marker for that."""
    reasoning = unclosed_reasoning(parts)
    if reasoning and server_part == "text":
        _, end = reasoning.markers or THINK
        return (*parts[:-1], replace(reasoning, closed=True), Text(text.removeprefix(end)))
    if reasoning:
        return (*parts[:-1], replace(reasoning, text=reasoning.text + text))
    if server_part == "reasoning":
        start, _ = THINK
        return (*parts, Reasoning(text.removeprefix(start), closed=False))
    if not text:
        return parts
    settled, unsettled = _split_after_reasoning(parts)
    return (*settled, Text(unsettled + text))


def _parse_answer(text: str, framing: Framing) -> list[Part]:
    """Split what follows the reasoning into its lead, texts, calls and tail."""
    lead_match = framing.lead_pattern.match(text)
    lead = lead_match[0] if lead_match else ""
    body = text[len(lead) :]
    segments = find_calls(body, framing.calling, after_lead=bool(lead)) if framing.calling else [body]

    has_no_markers = not lead_match and segments == [text]
    if has_no_markers and text.lstrip() in framing.unfinished_openings:
        return [Markup(text)]

    parts: list[Part] = [Markup(lead)]
    for segment in segments:
        if isinstance(segment, str):
            tail = _first_suffix(segment, framing.tail_prefixes)
            parts += [Text(segment.removesuffix(tail)), Markup(tail)]
        else:
            parts.append(segment)
    return [part for part in parts if part.text]


def _first_suffix(text: str, candidates: list[str]) -> str:
    """The first of the candidates that the text ends with, or "" if it ends with none."""
    for candidate in candidates:
        if text.endswith(candidate):
            return candidate
    return ""


def unmarked(parts: Sequence[Part]) -> str:
    """The text of the parts, with a space for each character of their markers and calls, so that positions hold."""
    texts = []
    for part in parts:
        if isinstance(part, Reasoning):
            texts.append(_unmarked_reasoning(part))
        elif isinstance(part, Text):
            texts.append(part.text)
        else:
            texts.append(" " * len(part.text))
    return "".join(texts)


def _unmarked_reasoning(reasoning: Reasoning) -> str:
    """The reasoning with spaces for its markers, even for an end marker of which only a part has come."""
    start, end = reasoning.markers or THINK
    text = reasoning.text
    if not reasoning.closed:
        text = text.removesuffix(_first_suffix(text, marker_prefixes(end)))
    return (" " * len(start) + text).ljust(len(str(reasoning)))


def spell(parts: Sequence[Part]) -> str:
    """Join parts into one text. A newline keeps two texts or two results apart, as in llama-server and vLLM."""
    texts = []
    previous_type = None
    for part in parts:
        if type(part) is previous_type and previous_type in (Text, ToolResult):
            texts.append("\n")
        texts.append(str(part))
        previous_type = type(part)
    return "".join(texts)


class SplitReply(NamedTuple):
    """A reply as its reader sees it, without markers and calls."""

    reasoning: str
    answer: str
    open: bool = False  # the reasoning has not ended yet


def split(text: str | Sequence[Part], opened: bool = False) -> SplitReply:
    """Separate a reply's reasoning from its answer, and trim the whitespace that stood beside markers and calls.

    For a reply that is given as one text, `opened` says that the template already began the reasoning.
    """
    if isinstance(text, str):
        parts: Sequence[Part] = parse(_with_reasoning_start(text) if opened else text)
    else:
        parts = text

    answer = spell([part for part in parts if isinstance(part, Text | ToolResult)])
    if any(isinstance(part, ToolCall) for part in parts):
        answer = answer.rstrip()

    thoughts = [part for part in parts if isinstance(part, Reasoning)]
    if thoughts:
        reasoning = "\n".join(thought.text.strip() for thought in thoughts)
        return SplitReply(reasoning, answer.lstrip(), open=not thoughts[-1].closed)
    if parts and isinstance(parts[0], Markup):
        answer = answer.lstrip()
    return SplitReply("", answer)


def _with_reasoning_start(text: str) -> str:
    """Put back the start marker that the template wrote. The end marker in the text tells which one that was."""
    if PLAIN.reasoning_start_pattern.match(text):
        return text
    for start, end in MARKERS:
        if end in text:
            return start + text
    start, _ = THINK
    return start + text


def opener(prompt: str, framing: Framing = PLAIN) -> str:
    """The reasoning marker that a prompt leaves open at its end, or "" if it leaves none."""
    prompt = prompt.rstrip()
    starts = [start for start in framing.ends if prompt.endswith(start)]
    return max(starts, key=len, default="")
