"""The format in which a model writes tool calls, read off the past calls that its template renders.

A model is trained on what its template writes, so it writes calls in the same way. `tool_conventions.py` renders a
turn with made-up calls, which under Qwen 2.5's template comes out as

    <tool_call>
    {"name": "FUNA", "arguments": {"KEYA": "VALA", "KEYB": "VALB"}}
    </tool_call>
    <tool_call>
    {"name": "FUNB", ...

The bodies are found by their made-up arguments, and the way in which they parse gives the syntax. What lies before,
between and after them gives the markers, in which each made-up word becomes a placeholder such as {name}.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from tokenglass.engine.markers import CallMarkers, CallSyntax, Framing, any_literal, pieces
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.conventions import ANSWER
from tokenglass.engine.text.literals import STRICT_JSON, read_literal, to_json
from tokenglass.engine.text.prefix import common_start

# The made-up calls. Three of them show what comes between two bodies, and what of that varies.
SAMPLE_NAMES = ("FUNA", "FUNB", "FUNC")
SAMPLE_IDS = ("IDENTITYA", "IDENTITYB", "IDENTITYC")  # of nine letters, so that Mistral's templates take them
SAMPLE_ARGUMENTS = {"KEYA": "VALA", "KEYB": "VALB"}
SAMPLE_NUMBER = 4242

_PLACEHOLDERS = {
    "{name}": "|".join(SAMPLE_NAMES),
    "{id}": "|".join(SAMPLE_IDS),
    "{key}": "|".join(SAMPLE_ARGUMENTS),
    "{any}": r'(?<=[:"])\d(?!\w)',  # a call's number, as in `functions.FUNA:0`
}

HERMES = CallMarkers(
    "object", firsts=("<tool_call>\n",), nexts=("\n</tool_call>\n<tool_call>\n",), last="\n</tool_call>"
)
# LFM2's and Granite 3's templates show the tools and no past call. Each key is a text in the source.
_KNOWN_FORMATS = {
    "List of tools": CallMarkers(
        "python", firsts=("<|tool_call_start|>[{name}",), nexts=(", {name}",), last="]<|tool_call_end|>"
    ),
    "<|tool_call|>": CallMarkers("object", firsts=("<|tool_call|>[",), nexts=(", ",), last="]"),
}

_HARMONY_RECIPIENT = " to=functions.{name}"
_HARMONY_CHANNEL = "<|channel|>commentary"


def _harmony_openings() -> tuple[str, ...]:
    """The ways in which gpt-oss opens a call. Its template writes the recipient first, and the model the channel."""
    new_messages = ("", "<|end|><|start|>assistant")
    addresses = (_HARMONY_CHANNEL + _HARMONY_RECIPIENT, _HARMONY_RECIPIENT + _HARMONY_CHANNEL)
    content_types = (" <|constrain|>json", " json", "")
    return tuple("".join(header) + "<|message|>" for header in product(new_messages, addresses, content_types))


_HARMONY_OPENINGS = _harmony_openings()


@dataclass(frozen=True)
class SampleTurns:
    """What a template renders for an assistant's turn, from the end of the question on. Empty where it fails."""

    answer: str  # ANSWER, and no call
    calls: str  # calls with SAMPLE_ARGUMENTS: three, or one if the template shows no more
    answer_and_call: str  # ANSWER, and one such call
    numbers: str  # one call whose two arguments are SAMPLE_NUMBER
    booleans: str  # one call whose two arguments are True


Extent = tuple[int, int]


class _Bodies(NamedTuple):
    """The bodies of the calls in a rendered turn."""

    format: CallMarkers  # without its markers
    spans: list[Extent]  # never empty


class _ParsedBody(NamedTuple):
    syntax: CallSyntax
    span: Extent
    value: Any


def derive_call_format(samples: SampleTurns, framing: Framing) -> CallMarkers | None:
    """The format in which the template writes past calls, or None if it writes none that can be read."""
    bodies = _find_bodies(samples.calls, samples)
    if not bodies:
        return None
    before, *nexts, after = _markers_around(samples.calls, bodies.spans)
    before_answer, _, after_answer = samples.answer.partition(ANSWER)

    first = _without_reply_opening(before, before_answer, framing)
    firsts = [first, *_openings_after_answer(samples)]
    # Models also write forms that their templates do not.
    if _HARMONY_RECIPIENT in first:
        firsts = [*_HARMONY_OPENINGS, *firsts]
    elif not first.strip():  # Llama 3, which may add a tag
        firsts.append("<|python_tag|>")
        nexts = nexts or ["; "]

    # Where an answer has a tail, the markers that end the turn are the reply's own, after a call as well.
    last = after if framing.tail else _without_common_end(after, after_answer)
    return replace(bodies.format, firsts=tuple(dict.fromkeys(firsts)), nexts=tuple(dict.fromkeys(nexts)), last=last)


def _without_reply_opening(before_call: str, before_answer: str, framing: Framing) -> str:
    """Cut from the text before the first call what opens any reply: the header, and markers of reasoning or answers."""
    header = before_answer.rstrip().removesuffix(framing.lead.rstrip())
    marker = before_call.removeprefix(common_start(before_call, header))
    reply_markers = any_literal({*framing.ends, *framing.ends.values(), *framing.leads})
    return re.sub(rf"\A(\s*({reply_markers}))+", "", marker)


def _openings_after_answer(samples: SampleTurns) -> list[str]:
    """The marker that opens a call after some text, which may differ. Empty if the template shows no such turn."""
    if ANSWER not in samples.answer_and_call:
        return []
    bodies = _find_bodies(samples.answer_and_call, samples)
    if not bodies:
        return []
    before_call = _markers_around(samples.answer_and_call, bodies.spans)[0]
    return before_call.split(ANSWER)[1:2]


def _without_common_end(text: str, other: str) -> str:
    """The text without the tags and words with which the other text ends too."""
    text_pieces = pieces(text)
    other_pieces = pieces(other)
    while text_pieces and other_pieces and text_pieces[-1] == other_pieces[-1]:
        text_pieces.pop()
        other_pieces.pop()
    return "".join(text_pieces)


def _markers_around(text: str, spans: list[Extent]) -> list[str]:
    """The texts before, between and after these spans, with placeholders for the made-up words."""
    markers = []
    at = 0
    for start, end in spans:
        markers.append(_with_placeholders(text[at:start]))
        at = end
    markers.append(_with_placeholders(text[at:]))
    return markers


def _with_placeholders(text: str) -> str:
    for placeholder, pattern in _PLACEHOLDERS.items():
        text = re.sub(pattern, placeholder, text)
    return text


def _find_bodies(text: str, samples: SampleTurns) -> _Bodies | None:
    """Find the syntax of the bodies in a rendered turn, and where they lie."""
    parsed = list(_bracketed_bodies(text))
    if not parsed:
        return _find_tagged_bodies(text, samples)
    first = parsed[0]
    body_format = CallMarkers(first.syntax, firsts=())
    if first.syntax == "object":
        name_key = _key_of(first.value, SAMPLE_NAMES[0])
        arguments_key = _key_of(first.value, SAMPLE_ARGUMENTS) if name_key else ""
        body_format = replace(body_format, keys=(name_key, arguments_key))
    return _Bodies(body_format, [body.span for body in parsed])


def _key_of(record: dict[str, Any], value: Any) -> str:
    """The first key that has this value, or "" if none has."""
    return next((key for key in record if record[key] == value), "")


def _bracketed_bodies(text: str) -> Iterator[_ParsedBody]:
    """Try each opening bracket as the start of a body, except those inside a body that was found."""
    end = 0
    for bracket in re.finditer("[{(]", text):
        if bracket.start() < end:
            continue
        body = _json_body(text, bracket.start()) or _literal_body(text, bracket.start())
        if body:
            _, end = body.span
            yield body


def _json_body(text: str, start: int) -> _ParsedBody | None:
    """The JSON at `start`, if it is the made-up arguments or an object that holds them."""
    try:
        value, end = STRICT_JSON.raw_decode(text, start)
    except ValueError:
        return None
    if value == SAMPLE_ARGUMENTS:
        return _ParsedBody("json", (start, end), value)
    if SAMPLE_ARGUMENTS in value.values():
        return _ParsedBody("object", (start, end), value)
    return None


def _literal_body(text: str, start: int) -> _ParsedBody | None:
    """The literal at `start`, if it is the made-up arguments in Python's or Gemma's spelling."""
    try:
        value, end = read_literal(text, start)
    except ValueError:
        return None
    if value != SAMPLE_ARGUMENTS:
        return None
    return _ParsedBody("python" if text[start] == "(" else "gemma", (start, end), value)


def _find_tagged_bodies(text: str, samples: SampleTurns) -> _Bodies | None:
    """Find bodies whose arguments each stand in tags. A string may have other tags than a number."""
    string_tags = _argument_tags(text, value_pattern="VAL[AB]")
    number_tags = _argument_tags(samples.numbers, value_pattern=str(SAMPLE_NUMBER))
    if not string_tags or not number_tags:
        return None
    boolean_tags = _argument_tags(samples.booleans, value_pattern="True") or number_tags
    other_tags = (_with_differences_open(number_tags[0], boolean_tags[0]), number_tags[1])

    opening, closing = string_tags
    body = "".join(f"{opening}{value}{closing}".replace("{key}", key) for key, value in SAMPLE_ARGUMENTS.items())
    spans = [match.span() for match in re.finditer(re.escape(body), text)]
    if not spans:
        return None
    return _Bodies(CallMarkers("tags", firsts=(), string=string_tags, other=other_tags), spans)


def _argument_tags(text: str, value_pattern: str) -> tuple[str, str] | None:
    """What opens and what closes an argument, in a rendered call whose two values match this pattern.

    Both values are followed by the closing tag, so that is what the texts after them begin with. The rest of the text
    between the values opens the second argument.
    """
    first_key = max(0, text.find("KEYA"))
    around_values = re.split(value_pattern, text[first_key:], flags=re.IGNORECASE)
    if len(around_values) < 3:
        return None
    after_first = re.sub("KEY[AB]", "{key}", around_values[1])
    after_second = re.sub("KEY[AB]", "{key}", around_values[2])
    closing = common_start(after_first, after_second)
    return after_first.removeprefix(closing), closing


def _with_differences_open(tag: str, other: str) -> str:
    """The tag with {any} for each piece in which the other differs, such as the name of the value's type."""
    merged = ""
    for piece, other_piece in zip(pieces(tag), pieces(other), strict=False):
        merged += piece if piece == other_piece else "{any}"
    return merged


def assumed_call_format(source: str) -> CallMarkers:
    """The format for a template that writes no past call: its family's if that is known, and otherwise Hermes's."""
    for sign, call_format in _KNOWN_FORMATS.items():
        if sign in source:
            return call_format
    return HERMES


def remark_leads(call_format: CallMarkers) -> tuple[str, ...]:
    """The markers that can open a remark before the calls. Only gpt-oss has one, its commentary channel."""
    if call_format.firsts[0] in _HARMONY_OPENINGS:
        return (f"{_HARMONY_CHANNEL}<|message|>",)
    return ()


def write_calls(calls: list[ToolCall], call_format: CallMarkers) -> str:
    """Write calls as the model would, in one of the formats that `assumed_call_format` gives."""
    text = ""
    for number, call in enumerate(calls):
        marker = call_format.firsts[0] if number == 0 else call_format.nexts[0]
        text += marker.replace("{name}", call.name)
        if call_format.syntax == "object":
            arguments = call.arguments or "{}"
            text += f'{{"name": {to_json(call.name)}, "arguments": {arguments}}}'
        else:
            keywords = [f"{key}={to_json(value)}" for key, value in (call.values or {}).items()]
            text += f"({', '.join(keywords)})"
    return text + call_format.last
