"""The markers that give a reply its parts: those that any model may use, and those of one template."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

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
class Framing:
    """What a model writes around its reasoning and its answer, beyond the MARKERS that any reply may use."""

    pairs: tuple[tuple[str, str], ...] = ()  # the start and the end of reasoning
    leads: tuple[str, ...] = ()  # each can open the answer
    tail: str = ""  # it closes the answer, and runs on through the token that ends the turn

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


def starts_of(marker: str) -> list[str]:
    """The starts of a marker that hold at least its first tag, longest first."""
    first = next((len(start) for start in accumulate(pieces(marker)) if start[-1] in ">]" and len(start) > 2), None)
    return [marker[:end] for end in range(len(marker), first - 1, -1)] if first else []


PLAIN = Framing()
