"""What every streaming detector shares: its view of the text, and the shape of its answer."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# A reply is judged a step at a time, with context on both sides. All three count characters.
STEP = 64
CONTEXT_BEFORE = 1024
CONTEXT_AFTER = 96

_QUOTATION = re.compile(
    r"""
      (?<!`) `{1,2} [^`\n]+ `{1,2} (?!`)    # inline code
    | " [^"\n]{1,60} "
    | (?<!\w) ' [^'\n]{1,60} ' (?!\w)       # not apostrophes
    | [“„‘«「] [^”“’»」\n]{1,60} [”“’»」]
    """,
    re.VERBOSE,
)
_QUOTATION_LOOKBACK = 300  # characters
_SPACES_IN_SPEECH = 3  # a quotation with this many is speech, and not the mention of a term
_EXCERPT_CHARACTERS = 40


@dataclass
class Window:
    """One step of a reply, `text[step_start:step_end]`, between its context. Indexes count from the start of `text`."""

    text: str
    step_start: int
    step_end: int
    offset: int  # where `text` starts in the reply
    fences: list[int]  # where code blocks have opened and closed so far, counted in the reply
    _topics: dict[str, bool] = field(default_factory=dict)

    @property
    def is_last(self) -> bool:
        """Whether the reply ends with this step."""
        return self.step_end == len(self.text)

    def is_due(self, interval: int) -> bool:
        """True once in `interval` characters and at the end: a rule that reads far back need not run at each step."""
        return self.is_last or (self.offset + self.step_end) % interval == 0

    def matches(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """The matches that start in this step."""
        for match in pattern.finditer(self.text, self.step_start):
            if match.start() >= self.step_end:
                return
            yield match

    def in_code_block(self, index: int) -> bool:
        fences_before = bisect_right(self.fences, self.offset + index)
        return fences_before % 2 == 1

    def is_quoted(self, index: int) -> bool:
        """Whether `index` is in inline code, or in a quotation too short to be speech."""
        line_start = self.text.rfind("\n", 0, index) + 1
        search_start = max(line_start, index - _QUOTATION_LOOKBACK)
        for match in _QUOTATION.finditer(self.text, search_start):
            if match.end() <= index:
                continue
            if match.start() >= index:
                return False
            quotation = match[0]
            return quotation.startswith("`") or quotation.count(" ") < _SPACES_IN_SPEECH
        return False

    def discusses(self, topic: re.Pattern[str]) -> bool:
        """Whether the step or its context has one of a topic's words."""
        if topic.pattern not in self._topics:
            self._topics[topic.pattern] = topic.search(self.text.lower()) is not None
        return self._topics[topic.pattern]


def topic(stems: str) -> re.Pattern[str]:
    """A pattern for the words which show that a symptom is the reply's subject, and so no fault.

    `stems` is a regex of alternatives in lower case. One counts only at the start of a word, and not after a leaked
    marker or inside a control token.
    """
    return re.compile(rf"(?<![a-z_▁ġ|<])(?:{stems})")


def excerpt(text: str) -> str:
    """The start of a text, quoted for a message."""
    if len(text) > _EXCERPT_CHARACTERS:
        return repr(text[:_EXCERPT_CHARACTERS] + "…")
    return repr(text)


def character_before(text: str, index: int) -> str:
    """Empty at the start of the text."""
    return text[index - 1 : index]


def character_at(text: str, index: int) -> str:
    """Empty at the end of the text."""
    return text[index : index + 1]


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
    explained_by: tuple[str, ...] = ()  # a hit beside a finding of one of these kinds is dropped

    def scan(self, window: Window) -> Iterator[Hit]:
        """The evidence in the window's step."""
        raise NotImplementedError
