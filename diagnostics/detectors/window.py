"""What every detector shares: its view of the text, and the shape of its answer."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

STEP = 64
AHEAD = 96
BEHIND = 1024

_QUOTED = re.compile(
    r"(?<!`)`{1,2}[^`\n]+`{1,2}(?!`)"
    r"""|"[^"\n]{1,60}"|(?<!\w)'[^'\n]{1,60}'(?!\w)|[“„‘«「][^”“’»」\n]{1,60}[”“’»」]"""
)
_QUOTED_WORDS = 3


@dataclass
class Window:
    """One step of a reply, `text[lo:hi]`, between its context. Indexes count from `offset` in the reply."""

    text: str
    lo: int
    hi: int
    offset: int
    fences: list[int]
    _topics: dict[str, bool] = field(default_factory=dict)

    @property
    def last(self) -> bool:
        return self.hi == len(self.text)

    def every(self, characters: int) -> bool:
        """For a rule that reads far back, and so need not run at each step."""
        return self.last or (self.offset + self.hi) % characters == 0

    def matches(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """The matches that start in this step."""
        for match in pattern.finditer(self.text, self.lo):
            if match.start() >= self.hi:
                return
            yield match

    def fenced(self, index: int) -> bool:
        return bisect_right(self.fences, self.offset + index) % 2 == 1

    def quoted(self, index: int) -> bool:
        """Whether `index` is in inline code, or in a quotation too short to be speech."""
        line = max(self.text.rfind("\n", 0, index) + 1, index - 300)
        for match in _QUOTED.finditer(self.text, line):
            if match.end() > index:
                return match.start() < index and (match[0][0] == "`" or match[0].count(" ") < _QUOTED_WORDS)
        return False

    def discusses(self, topic: re.Pattern[str]) -> bool:
        if topic.pattern not in self._topics:
            self._topics[topic.pattern] = topic.search(self.text.lower()) is not None
        return self._topics[topic.pattern]


def topic(words: str) -> re.Pattern[str]:
    """A pattern for word stems, given in lower case, that show a symptom to be the reply's subject."""
    return re.compile(rf"(?<![a-z_▁ġ|<])(?:{words})")


def excerpt(text: str) -> str:
    return repr(text[:40] + "…" * (len(text) > 40))


class Hit(NamedTuple):
    """Evidence at `start` to `end` of a window's text; `start` is negative where it began before the window."""

    start: int
    end: int
    message: str


class Detector:
    """Looks for one kind of fault, one step at a time. An instance serves one reply."""

    kind: str
    cause: str
    advice: str
    explained_by: tuple[str, ...] = ()

    def scan(self, window: Window) -> Iterator[Hit]:
        raise NotImplementedError
