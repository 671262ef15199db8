"""A loop that is not exact: the same few phrases, in another order or with small changes."""

import re
from collections import Counter
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.loops import SONG_TOPIC, LoopDetector
from tokenglass.diagnostics.detectors.window import STEP, Hit, Window, excerpt

_INTERVAL = 4 * STEP
_SPANS = (400, 800)  # characters, counted back from the present
_NGRAM = 12  # characters

# Shares of a text's n-grams that are distinct. A refrain between new lines leaves about half.
_NEXT_TO_NOTHING_NEW = 0.15
_LITTLE_NEW = 0.33  # this is a loop only if one phrase has _MIN_PHRASE_COPIES
_MIN_PHRASE_COPIES = 5

_CJK = r"[\u3040-\u9fff]"  # each such character counts as a word
_CLAUSE = re.compile(rf"[^.!?。！？,，\n]{{20,}}|{_CJK}{{8,}}")
_WORD_OR_NUMBER = re.compile(rf"{_CJK}|\w+")
_WORD_IN_A_SENTENCE = re.compile(rf"(?<![^\W\d])[^\W\d]++(?=[ ,.])|{_CJK}")
_SYNTAX = re.compile(r"""[|_{}<>\[\]\\\t"/%=]|  |[a-z]\.[a-z]""")
_NUMBER = re.compile(r"\d+")
_PAUSE = re.compile("[,.!?，。]")
_SEVERAL = 5  # marks of syntax, distinct numbers, distinct words or pauses
_MIN_PROSE_LINE = 60  # characters, on average


class RecurringPhrases(LoopDetector):
    """Finds prose that only reshuffles what it has just said."""

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.is_due(_INTERVAL):
            return
        end = window.step_end
        for span in _SPANS:
            start = end - span
            if start < 0:
                continue
            phrase = _recurring_phrase(window.text[start:end])
            if phrase is None:
                continue
            if window.in_code_block(start) or window.in_code_block(end) or window.discusses(SONG_TOPIC):
                continue
            yield Hit(start, end, f"{excerpt(phrase.strip())} keeps coming back, with nothing new.")


def _recurring_phrase(text: str) -> str | None:
    """The commonest phrase of a text, if the text is prose that says nothing new."""
    if not _end_came_before(text) or not _is_prose(text):
        return None
    ngrams = Counter(text[index : index + _NGRAM] for index in range(len(text) - _NGRAM))
    new_share = len(ngrams) / ngrams.total()
    phrases = Counter(_CLAUSE.findall(text)) or ngrams
    phrase, copies = phrases.most_common(1)[0]
    loops = new_share < _NEXT_TO_NOTHING_NEW or (new_share < _LITTLE_NEW and copies >= _MIN_PHRASE_COPIES)
    if not loops or _ends_with_new_words(text):
        return None
    return phrase


def _end_came_before(text: str) -> bool:
    """Whether either of two n-grams near the end is there twice. This rules out most text cheaply."""
    last = text[-_NGRAM:]
    third_last = text[-3 * _NGRAM : -2 * _NGRAM]
    return text.count(last) > 1 or text.count(third_last) > 1


def _is_prose(text: str) -> bool:
    """Whether a text is no table, code, log, verse or worked sum. Those rightly repeat a frame around what changes."""
    if len(_SYNTAX.findall(text)) >= _SEVERAL or len(set(_NUMBER.findall(text))) >= _SEVERAL:
        return False
    if text.count("\n") >= len(text) / _MIN_PROSE_LINE:
        return False
    distinct_words = set(_WORD_IN_A_SENTENCE.findall(text.lower()))
    return len(distinct_words) >= _SEVERAL and len(_PAUSE.findall(text)) >= _SEVERAL


def _ends_with_new_words(text: str) -> bool:
    """Whether the last third has a word that the rest lacks, as a list of like sentences does."""
    words = _WORD_OR_NUMBER.findall(text)[1:-1]  # the first and the last may be cut
    last_third = 2 * len(words) // 3
    return not set(words[last_third:]).issubset(words[:last_third])
