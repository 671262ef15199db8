"""The markers that give a reply its parts: those that any model may use, and those of one template.

A marker is a text, such as `<think>`, that says what follows it. These types are stored in traces by their fields'
names. `engine/text/reply_markers.py` and `engine/text/call_format.py` fill them in from a chat template.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

THINK = ("<think>", "</think>")
# The start and end of reasoning, in the forms that are recognised under any template.
MARKERS = (
    THINK,
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)

NEVER_MATCHES = "(?!)"
SHORTEST_TAG = len("<a>")
_PIECE = re.compile(
    r"""
      <[^<>\s]*>        # a tag, such as <|end|>
    | \[[^\[\]\s]*\]    # or such as [INST]
    | \w+
    | .
    """,
    re.VERBOSE | re.DOTALL,
)

CallSyntax = Literal["object", "json", "python", "gemma", "tags"]


def pieces(text: str) -> list[str]:
    """Split a text into tags, words and single characters."""
    return _PIECE.findall(text)


def any_literal(texts: Iterable[str]) -> str:
    """A regular expression for any one of these texts. Where several match at one place, it takes the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or NEVER_MATCHES


def first_tag_end(marker: str) -> int | None:
    """The index at which the marker's first tag ends, or None if it has no tag."""
    end = 0
    for piece in pieces(marker):
        end += len(piece)
        if piece.endswith((">", "]")) and end >= SHORTEST_TAG:
            return end
    return None


def marker_prefixes(marker: str) -> list[str]:
    """The prefixes of a marker that hold at least its first tag, from the whole marker down."""
    shortest = first_tag_end(marker)
    if shortest is None:
        return []
    return [marker[:length] for length in range(len(marker), shortest - 1, -1)]


@dataclass(frozen=True)
class CallMarkers:
    """The format in which a model writes tool calls.

    A reply's calls are one of `firsts`, a body, one of `nexts` before each further body, and then `last`. In all these
    markers, {name}, {id}, {key} and {any} stand for what varies. `syntax` says how a body is written:

        object   {"name": "save", "arguments": {"text": "a"}}
        json     {"text": "a"}
        python   (text="a")
        gemma    {text:<|"|>a<|"|>}
        tags     <parameter=text>a</parameter>

    Only an `object` holds the tool's name. With the others, the marker before the body has a {name}.
    """

    syntax: CallSyntax
    firsts: tuple[str, ...]  # each can come before the first body; a grammar makes the model write the first of them
    nexts: tuple[str, ...] = ()  # each can come between two bodies
    last: str = ""  # comes after the last body
    string: tuple[str, str] = ("", "")  # for `tags`: what opens and closes an argument that is a string
    other: tuple[str, str] = ("", "")  # for `tags`: what opens and closes any other argument
    keys: tuple[str, str] = ("name", "arguments")  # of an `object`; both empty where the tool's name is its only key
    tools: str = "[]"  # the offered tools as JSON, whose schemas say which text in tags is a string
    salt: int = 0  # goes into the ids that are made for calls that bring none


@dataclass(frozen=True)
class Framing:
    """What a model writes around its reasoning and its answer, beyond the MARKERS that any reply may use.

    Command R7B writes `<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>`. The first two
    markers start and end the reasoning, the third is a lead, and the fourth begins the tail.
    """

    pairs: tuple[tuple[str, str], ...] = ()  # the start and the end of reasoning
    leads: tuple[str, ...] = ()  # each can open the answer
    tail: str = ""  # closes the answer, and runs on through the token that ends the turn
    calling: CallMarkers | None = None  # the format of calls, if tools were offered

    @cached_property
    def ends(self) -> dict[str, str]:
        """For each marker that can start reasoning, the marker that ends it."""
        return dict(MARKERS) | dict(self.pairs)

    @cached_property
    def lead(self) -> str:
        """What comes between the end of the reasoning and the answer."""
        for lead in self.leads:
            if lead not in self.ends.values():
                return lead
        return ""

    @cached_property
    def reasoning_start_pattern(self) -> re.Pattern[str]:
        """Matches any whitespace and then, as group 1, a marker that starts reasoning."""
        return re.compile(rf"\s*({any_literal(self.ends)})")

    @cached_property
    def lead_pattern(self) -> re.Pattern[str]:
        """Matches any whitespace and then one of the leads."""
        return re.compile(rf"\s*(?:{any_literal(self.leads)})")

    @cached_property
    def tail_prefixes(self) -> list[str]:
        """As much of the tail as a reply may end with, longest first."""
        return marker_prefixes(self.tail)

    @cached_property
    def unfinished_openings(self) -> set[str]:
        """The incomplete forms of the markers that open reasoning or an answer and are several tags long.

        A reply that ends after one of these has written markup, and no text.
        """
        openings = [start for start, _ in self.pairs]
        openings += self.leads
        unfinished = set()
        for opening in openings:
            unfinished.update(marker_prefixes(opening)[1:])
        return unfinished


PLAIN = Framing()  # for a template that has no markers of its own, or one that is not known
