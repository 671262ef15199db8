"""One token, a phrase or a paragraph repeated back to back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, excerpt, topic

MAX_PERIOD = 4000
_PROBE = 24
_STRIDE = 32

Bar = tuple[tuple[int, int], ...]


class LoopThresholds(NamedTuple):
    """Pairs of (copies, characters), any of which is enough. A loop seldom recovers, so `at_end` asks for less."""

    anywhere: Bar
    at_end: Bar
    runaway: Bar


_PROSE = LoopThresholds(
    ((4, 400), (6, 200), (30, 100)), ((3, 300), (5, 120), (15, 60), (30, 30)), ((8, 2000), (60, 1000))
)
_VERSE = LoopThresholds(((20, 500),), ((6, 600), (8, 200), (12, 120)), ((64, 1500),))
_SONG = LoopThresholds(((40, 1000),), ((20, 500),), ())
_SYMBOL = LoopThresholds(((200, 200),), ((40, 60),), ((1000, 2000),))
_STUCK = LoopThresholds(((100, 100),), ((30, 30),), _SYMBOL.runaway)  # Ollama ends a reply after 30 copies of a token
_BLANK = LoopThresholds(((250, 2000),), ((50, 200),), ((500, 4000),))
_ORNAMENT = LoopThresholds((), ((80, 200), (130, 130)), ())
_CODE = LoopThresholds(((100, 4000),), ((12, 400), (8, 600), (6, 1000)), ())
_FILLER = LoopThresholds((), ((50, 600),), ())

_LIST_NUMBER = re.compile(r"(?<=\n)\d{1,4}(?=[.)] )")
_WORD = re.compile(r"[^\W\d_]+")
_SYNTAX = re.compile(r"[\[\]{}=<>_\\\t]|\w\(|[;,]\n |\n  |;\n|\d:\d\d|\w[/.][a-z]|\",|\b(?:INFO|WARN|ERROR|DEBUG)")
_SENTENCE_BREAK = re.compile(r"[\w)$][.?!]\s+[A-Z][a-z ']|。")
_RULE = re.compile(r"[-=_*#~+.·•…—–^/\\|:<>\s\u2500-\u25ff]+")
_NUMBER_SO_FAR = re.compile(r"\d[.,]?\d*\Z")
_ARRAY_SO_FAR = re.compile(r"[\[{(=]\s*\S{0,12}\Z")
_SEQUENCE_SO_FAR = re.compile(r"[A-Za-z0-9+/]{12}\Z")
SONG_TOPIC = topic(
    r"chorus|refrain|verse\b|lyrics|outro|song|chant|mantra|\w+ times:"
    r"|times,? as (?:you )?(?:asked|requested)|estribillo|副歌|サビ|припев"
)


@dataclass
class _Run:
    unit: str
    start: int
    end: int
    limits: LoopThresholds | None = None

    def reaches(self, bar: Bar) -> bool:
        length = self.end - self.start
        return any(length >= max(characters, copies * len(self.unit)) for copies, characters in bar)


class Repetition(Detector):
    kind = "repetition"
    cause = "The model is in a loop: sampling is too narrow for it, or the runtime computed the prompt wrongly."
    advice = "Run `tokenglass why` to tell which. If it is sampling, raise --temp or --repeat-penalty."

    def __init__(self) -> None:
        self.runaway = False
        self._history = ""
        self._run: _Run | None = None

    def scan(self, window: Window) -> Iterator[Hit]:
        # The items of a looping list differ only in their numbers.
        first = max(0, window.lo - 5)
        text = _LIST_NUMBER.sub(lambda number: "1" * len(number[0]), window.text[first : window.hi + 6])
        for lo in range(window.lo, window.hi, _STRIDE):
            hi = min(lo + _STRIDE, window.hi)
            self._history = self._history[-2 * MAX_PERIOD :] + text[lo - first : hi - first]
            position = window.offset + hi
            if self._run:
                self._extend(self._run, position)
                yield from self._judge(self._run, window)
            if not self._run or self._run.end < position:
                self._run = self._find(position)
                if self._run:
                    yield from self._judge(self._run, window)

    def _find(self, position: int) -> _Run | None:
        """The run that ends here: the distance to the last copy of the newest characters is its period."""
        history, size = self._history, len(self._history)
        earlier = history.rfind(history[-_PROBE:], max(0, size - _PROBE - MAX_PERIOD), size - 1)
        if earlier < 0:
            return None
        period, start = size - _PROBE - earlier, earlier
        for step in (256, 16, 1):
            while start >= step and history[start - step : start] == history[start - step + period : start + period]:
                start -= step
        return _Run(history[start : start + period], position - size + start, position)

    def _extend(self, run: _Run, position: int) -> None:
        new, period = position - run.end, len(run.unit)
        seen, expected = self._history[-new:], self._history[-new - period : -period]
        run.end += new if seen == expected else next(i for i in range(new) if seen[i] != expected[i])

    def _judge(self, run: _Run, window: Window) -> Iterator[Hit]:
        copies = (run.end - run.start) // len(run.unit)
        if copies < 3:
            return
        start, end = run.start - window.offset, run.end - window.offset
        limits = run.limits = run.limits or _limits(run.unit, max(0, start), window)
        self.runaway |= run.reaches(limits.runaway)
        at_end = window.last and not window.text[end:].strip(" \n.…")
        if at_end and limits in (_CODE, _FILLER) and not window.fenced(end):
            # A table or a log ends with a whole row, where the token limit cuts a loop anywhere.
            at_end = "\n" not in window.text[end - 1] + run.unit[(run.end - run.start) % len(run.unit)]
        if run.reaches(limits.anywhere) or (at_end and run.reaches(limits.at_end)):
            yield Hit(start, end, f"{excerpt(run.unit.strip() or run.unit)} repeats over and over.")


def _limits(unit: str, start: int, window: Window) -> LoopThresholds:
    """How much repetition is healthy depends on what is repeated, and where."""
    before = window.text[max(0, start - 40) : start]
    words, twice = _WORD.findall(unit), unit * 2
    if unit.isspace() or unit == "\ufffd":
        return _BLANK
    if not words:
        if window.offset + start == 0 and window.text.startswith(unit * 3) and not unit.strip("@!?$%&#\"'(),;"):
            return _STUCK
        if not unit.strip("#*.…/\\:<>^ "):
            return _ORNAMENT
        number = any(map(str.isdigit, unit)) and (not unit.isdigit() or _NUMBER_SO_FAR.search(before))
        zeros = unit == "0" and before
        drawn = _RULE.fullmatch(unit) or "\n" in unit or "|" in unit
        return _FILLER if number or zeros or drawn or window.fenced(start) else _SYMBOL
    if unit.isascii() and unit.isalnum():
        bases = len(unit) > 1 and not unit.upper().strip("ACGTU")
        if bases or (before and unit in ("A", "F", "f", "x", "X")) or _SEQUENCE_SO_FAR.search(before + unit[0]):
            return _FILLER if unit != "G" or not before[-12:].strip("ACGT") else _PROSE
    if "|" in unit or (len(set(words)) < 2 and _ARRAY_SO_FAR.search(before)):
        return _FILLER
    data = _SYNTAX.search(twice) or ("," in unit and " " not in unit)
    if window.fenced(start + len(unit)) or (data and not _SENTENCE_BREAK.search(twice)):
        return _CODE if len(set(words)) >= 2 and (" " in unit or "(" in unit) else _FILLER
    if window.discusses(SONG_TOPIC):
        return _SONG if len(unit) > 1 else _SYMBOL
    lines = twice.split("\n")
    return _VERSE if len(lines) > 1 and max(map(len, lines)) <= 60 and not _two_sentences(lines) else _PROSE


def _two_sentences(lines: list[str]) -> bool:
    return any(len(line) > 40 and _SENTENCE_BREAK.search(line) for line in lines)
