"""The markers that give a reply its parts: those that any model may use, and those of one template."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

THINK = "<think>", "</think>"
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
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


def pieces(text: str) -> list[str]:
    """A text in tags, words and single characters."""
    return _PIECE.findall(text)


@dataclass(frozen=True)
class Calling:
    """How a model writes tool calls. In its texts, {name}, {id}, {key} and {any} stand for what varies.

    A call's body is a JSON `object` that holds its name too, or only its arguments: as `json`, in the manner of
    `python` or of `gemma`, or each in `tags`.
    """

    syntax: Literal["object", "json", "python", "gemma", "tags"]
    firsts: tuple[str, ...]  # each can come before the first body; the model is made to write the first of them
    nexts: tuple[str, ...] = ()  # between two bodies
    last: str = ""  # after the last one
    string: tuple[str, str] = ("", "")  # the tags around an argument that is a string
    other: tuple[str, str] = ("", "")  # around any other
    keys: tuple[str, str] = ("name", "arguments")  # of an object; empty where the name itself is the key
    tools: str = "[]"  # those that were offered, whose schemas say which text in tags is a string
    salt: int = 0  # for the ids of calls that bring none


@dataclass(frozen=True)
class Framing:
    """What a model writes around its reasoning and its answer, beyond the MARKERS that any reply may use."""

    pairs: tuple[tuple[str, str], ...] = ()  # the start and the end of reasoning
    leads: tuple[str, ...] = ()  # each can open the answer
    tail: str = ""  # it closes the answer, and runs on through the token that ends the turn
    calling: Calling | None = None  # if tools were offered

    @cached_property
    def ends(self) -> dict[str, str]:
        return dict(MARKERS) | dict(self.pairs)

    @cached_property
    def lead(self) -> str:
        """What comes between the end of the reasoning and the answer."""
        return next((lead for lead in self.leads if lead not in self.ends.values()), "")

    @cached_property
    def opening(self) -> re.Pattern[str]:
        return _any_of(self.ends)

    @cached_property
    def leading(self) -> re.Pattern[str]:
        return _any_of(self.leads)

    @cached_property
    def tails(self) -> list[str]:
        return starts_of(self.tail)

    @cached_property
    def unfinished(self) -> set[str]:
        """The starts of the openings that are several tags long, which are no text though the reply may end there."""
        markers = (*(start for start, _ in self.pairs), *self.leads)
        return {start for marker in markers for start in starts_of(marker)[1:]}


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"\s*({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")


def first_tag(marker: str) -> int | None:
    """Where the marker's first tag ends."""
    return next((len(start) for start in accumulate(pieces(marker)) if start[-1] in ">]" and len(start) > 2), None)


def starts_of(marker: str) -> list[str]:
    """The starts of a marker that hold at least its first tag, longest first."""
    first = first_tag(marker)
    return [marker[:end] for end in range(len(marker), first - 1, -1)] if first else []


PLAIN = Framing()
