"""One token, a phrase or a paragraph repeated exactly and back to back. What is repeated is called the unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tokenglass.diagnostics.detectors.loops import SONG_TOPIC, LoopDetector
from tokenglass.diagnostics.detectors.window import Hit, Window, excerpt

MAX_PERIOD = 4000  # characters in a unit
_PROBE = 24  # the newest characters, of which an earlier copy is looked for
_STRIDE = 32  # characters between two such searches
_MIN_COPIES = 3


@dataclass(frozen=True)
class LoopThresholds:
    """How much repetition is a loop.

    Each entry is `copies: characters`. A run must reach both numbers of any one entry, so no entries means never.
    """

    anywhere: dict[int, int]
    at_end: dict[int, int]  # a loop seldom recovers, so less is needed when the reply ends inside it
    runaway: dict[int, int]  # it is certainly right to stop the reply


_PROSE = LoopThresholds(
    anywhere={4: 400, 6: 200, 30: 100},
    at_end={3: 300, 5: 120, 15: 60, 30: 30},
    runaway={8: 2000, 60: 1000},
)
_SHORT_LINES = LoopThresholds(anywhere={20: 500}, at_end={6: 600, 8: 200, 12: 120}, runaway={64: 1500})
_SONG = LoopThresholds(anywhere={40: 1000}, at_end={20: 500}, runaway={})
_SYMBOL = LoopThresholds(anywhere={200: 200}, at_end={40: 60}, runaway={1000: 2000})
# A server may end a reply after 30 copies of a token.
_SYMBOL_FROM_START = LoopThresholds(anywhere={100: 100}, at_end={30: 30}, runaway=_SYMBOL.runaway)
_WHITESPACE = LoopThresholds(anywhere={250: 2000}, at_end={50: 200}, runaway={500: 4000})
_ORNAMENT = LoopThresholds(anywhere={}, at_end={80: 200, 130: 130}, runaway={})
_CODE = LoopThresholds(anywhere={100: 4000}, at_end={6: 1000, 8: 600, 12: 400}, runaway={})
_SPACERS = LoopThresholds(anywhere={100: 400}, at_end={12: 48}, runaway={500: 2000})
_DATA = LoopThresholds(anywhere={}, at_end={50: 600}, runaway={})  # table rows, arrays, decimals, rules, DNA

_LIST_NUMBER = re.compile(r"(?<=\n)\d{1,4}(?=[.)] )")
_LIST_NUMBER_BEFORE = 5  # characters on each side of a step that can hold part of a match
_LIST_NUMBER_AFTER = 6

_WORD = re.compile(r"[^\W\d_]+")
_CODE_OR_LOG = re.compile(
    r"""
      [\[\]{}=<>_\\\t]
    | \w\(                  # a call
    | [;,]\n[ ] | \n[ ][ ]  # an indent
    | ;\n
    | \d:\d\d               # a time
    | \w[/.][a-z]           # a path or an attribute
    | ",
    | \b(?:INFO|WARN|ERROR|DEBUG)
    """,
    re.VERBOSE,
)
_SENTENCE_BREAK = re.compile(r"[\w)$][.?!]\s+[A-Z][a-z ']|。")
_RULE_OR_DRAWING = re.compile(r"[-=_*#~+.·•…—–^/\\|:<>\s\u2500-\u25ff]+")
_SPACER = re.compile(r"(?:(?:<[bh]r ?/?>|<p>\s*</p>|&nbsp;)\s*)+", re.IGNORECASE)
_LONGEST_SPACER = 24  # characters
_STUCK_SYMBOLS = "@!?$%&#\"'(),;"  # no healthy reply opens with a long run of these
_ORNAMENT_SYMBOLS = "#*.…/\\:<>^ "
_PADDING_LETTERS = ("A", "F", "f", "x", "X")  # as in base64, hex and masked text

# What the text before a run may end in.
_LEAD_CHARACTERS = 40
_SEQUENCE_CHARACTERS = 12
_IN_A_NUMBER = re.compile(r"\d[.,]?\d*\Z")
_IN_AN_ARRAY = re.compile(r"[\[{(=]\s*\S{0,12}\Z")
_IN_A_SEQUENCE = re.compile(rf"[A-Za-z0-9+/]{{{_SEQUENCE_CHARACTERS}}}\Z")

_MAX_SHORT_LINE = 60  # characters
_MAX_SHORT_LINE_OF_TWO_SENTENCES = 40


@dataclass
class _Run:
    """Copies of a unit from `start` to `end` of the reply. The last copy may be unfinished."""

    unit: str
    start: int
    end: int
    thresholds: LoopThresholds | None = None  # chosen once, when it first has enough copies to be judged

    @property
    def length(self) -> int:
        return self.end - self.start

    def reaches(self, threshold: dict[int, int]) -> bool:
        length = self.length
        return any(length >= max(characters, copies * len(self.unit)) for copies, characters in threshold.items())


class Repetition(LoopDetector):
    """Follows the run of exact copies that reaches the present, and looks for a new one when that breaks off."""

    def __init__(self) -> None:
        self.runaway = False
        self._history = ""  # the latest text, with its list numbers masked
        self._run: _Run | None = None

    def scan(self, window: Window) -> Iterator[Hit]:
        step = _step_with_list_numbers_masked(window)
        position = window.offset + window.step_start
        for index in range(0, len(step), _STRIDE):
            stride = step[index : index + _STRIDE]
            self._history = self._history[-2 * MAX_PERIOD :] + stride
            position += len(stride)
            if self._run:
                self._extend(self._run, position)
                yield from self._judge(self._run, window)
            if not self._run or self._run.end < position:
                self._run = self._find_run(position)
                if self._run:
                    yield from self._judge(self._run, window)

    def _find_run(self, position: int) -> _Run | None:
        """The run that ends here: the distance to the last copy of the newest characters is its period."""
        history = self._history
        probe_start = len(history) - _PROBE
        earlier_copy = history.rfind(history[-_PROBE:], max(0, probe_start - MAX_PERIOD), len(history) - 1)
        if earlier_copy < 0:
            return None
        period = probe_start - earlier_copy
        start = _start_of_periodic_text(history, earlier_copy, period)
        history_offset = position - len(history)
        return _Run(unit=history[start : start + period], start=history_offset + start, end=position)

    def _extend(self, run: _Run, position: int) -> None:
        """Move the run's end towards `position`, as far as the new text equals the text one period before it."""
        new_characters = position - run.end
        period = len(run.unit)
        actual = self._history[-new_characters:]
        expected = self._history[-new_characters - period : -period]
        if actual == expected:
            run.end = position
        else:
            run.end += next(index for index in range(new_characters) if actual[index] != expected[index])

    def _judge(self, run: _Run, window: Window) -> Iterator[Hit]:
        """Yield a hit if the run is long enough to be a loop, and note whether it is a runaway."""
        if run.length < _MIN_COPIES * len(run.unit):
            return
        start = run.start - window.offset
        end = run.end - window.offset
        if run.thresholds is None:
            run.thresholds = _thresholds_for(run.unit, max(0, start), window)
        if run.reaches(run.thresholds.runaway):
            self.runaway = True
        loops_to_the_end = _reply_ends_inside(run, window) and run.reaches(run.thresholds.at_end)
        if loops_to_the_end or run.reaches(run.thresholds.anywhere):
            shown = run.unit.strip() or run.unit
            yield Hit(start, end, f"{excerpt(shown)} repeats over and over.")


def _step_with_list_numbers_masked(window: Window) -> str:
    """The step's text with 1 for each digit of a list's numbers, as the items of a looping list differ only there."""
    start = max(0, window.step_start - _LIST_NUMBER_BEFORE)
    text = window.text[start : window.step_end + _LIST_NUMBER_AFTER]
    masked = _LIST_NUMBER.sub(lambda number: "1" * len(number[0]), text)
    return masked[window.step_start - start : window.step_end - start]


def _start_of_periodic_text(text: str, start: int, period: int) -> int:
    """Move `start` back while the text equals itself one period later: in long jumps first, which is cheaper."""
    for jump in (256, 16, 1):
        while start >= jump and text[start - jump : start] == text[start - jump + period : start + period]:
            start -= jump
    return start


def _reply_ends_inside(run: _Run, window: Window) -> bool:
    """Whether the reply ends in this run, and not because the run was complete."""
    end = run.end - window.offset
    if not window.is_last or window.text[end:].strip(" \n.…"):
        return False
    if run.thresholds not in (_CODE, _DATA) or window.in_code_block(end):
        return True
    # A table or a log ends with a whole row, where the token limit cuts a loop anywhere.
    last_character = window.text[end - 1]
    next_character = run.unit[run.length % len(run.unit)]
    return "\n" not in (last_character, next_character)


def _thresholds_for(unit: str, start: int, window: Window) -> LoopThresholds:
    """How much repetition is healthy, which depends on what is repeated, and where. The run begins at `start`."""
    if unit.isspace() or unit == "\ufffd":
        return _WHITESPACE
    if _is_spacer(unit) and not window.in_code_block(start + len(unit)):
        return _SPACERS
    lead = window.text[max(0, start - _LEAD_CHARACTERS) : start]
    distinct_words = len(set(_WORD.findall(unit)))
    if distinct_words == 0:
        return _thresholds_without_words(unit, lead, start, window)
    if _is_part_of_a_sequence(unit, lead):
        follows_dna = not lead[-_SEQUENCE_CHARACTERS:].strip("ACGT")
        return _PROSE if unit == "G" and not follows_dna else _DATA
    if "|" in unit or (distinct_words == 1 and _IN_AN_ARRAY.search(lead)):
        return _DATA
    if window.in_code_block(start + len(unit)) or _looks_like_code(unit):
        is_statement = distinct_words > 1 and (" " in unit or "(" in unit)
        return _CODE if is_statement else _DATA
    if window.discusses(SONG_TOPIC):
        return _SONG if len(unit) > 1 else _SYMBOL
    return _SHORT_LINES if _is_short_lines(unit) else _PROSE


def _is_spacer(unit: str) -> bool:
    """Whether a unit is HTML that shows nothing but space. A unit can start anywhere, and so cut a tag in two."""
    return len(unit) <= _LONGEST_SPACER and any(
        _SPACER.fullmatch(unit[shift:] + unit[:shift]) for shift in range(len(unit))
    )


def _thresholds_without_words(unit: str, lead: str, start: int, window: Window) -> LoopThresholds:
    """The thresholds for a unit of symbols or digits. `lead` is the text just before its run."""
    opens_reply = window.offset + start == 0 and window.text.startswith(unit * _MIN_COPIES)
    if opens_reply and not unit.strip(_STUCK_SYMBOLS):
        return _SYMBOL_FROM_START
    if not unit.strip(_ORNAMENT_SYMBOLS):
        return _ORNAMENT
    is_drawn = _RULE_OR_DRAWING.fullmatch(unit) or "\n" in unit or "|" in unit
    if is_drawn or _is_numeric_data(unit, lead) or window.in_code_block(start):
        return _DATA
    return _SYMBOL


def _is_numeric_data(unit: str, lead: str) -> bool:
    """Whether a unit is numbers with separators, the digits of a number that has begun, or zeros after any text."""
    if not unit.isdigit():
        return any(map(str.isdigit, unit))
    if unit == "0" and lead:
        return True
    return _IN_A_NUMBER.search(lead) is not None


def _is_part_of_a_sequence(unit: str, lead: str) -> bool:
    """Whether a unit is DNA or RNA, padding, or the rest of a long string such as base64."""
    if not (unit.isascii() and unit.isalnum()):
        return False
    if len(unit) > 1 and not unit.upper().strip("ACGTU"):
        return True
    if lead and unit in _PADDING_LETTERS:
        return True
    return _IN_A_SEQUENCE.search(lead + unit[0]) is not None


def _looks_like_code(unit: str) -> bool:
    """Whether a unit has the syntax of code, a log or CSV, and no sentences."""
    two_copies = unit * 2  # a unit can start anywhere, and so cut a pattern in two
    is_csv = "," in unit and " " not in unit
    has_syntax = is_csv or _CODE_OR_LOG.search(two_copies) is not None
    return has_syntax and not _SENTENCE_BREAK.search(two_copies)


def _is_short_lines(unit: str) -> bool:
    """Whether a unit is laid out as verse or a list is."""
    lines = (unit * 2).split("\n")
    if len(lines) == 1 or max(map(len, lines)) > _MAX_SHORT_LINE:
        return False
    return not any(len(line) > _MAX_SHORT_LINE_OF_TWO_SENTENCES and _SENTENCE_BREAK.search(line) for line in lines)
