"""A loop with no period: a few words in any order, case and spacing, or words and phrases that come again at once.

A list of coin tosses, moves or tags has as few words. But it spells and spaces them by a rule, and it is not made of
the function words that hold sentences together. A refrain is, but keeps their order.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import pairwise

from tokenglass.diagnostics.detectors.loops import SONG_TOPIC, LoopDetector
from tokenglass.diagnostics.detectors.window import STEP, Hit, Window, excerpt

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # each such character counts as a word
_INDIC = "\u0900-\u0963\u0971-\u0dff"  # whose vowel signs are no letters to `re`
_WORD = re.compile(rf"[{_CJK}]|[{_INDIC}]+|[^\W\d_{_CJK}]+(?:['’][^\W\d_]+)?")
_FUNCTION_WORD = re.compile(
    r"the|of|and|to|in|is|it|it's|that|this|i|i'm|you|we|he|she|they|was|are|am|be|for|with|as|but|so|let|me"
    r"|der|die|das|und|ist|ich|zu|les?|et|des|que|est|je|el|los|las|en|es|che|il|não|и|в|не|на|что|это|я"
    r"|[的是了我们这个在のはをにがで]"
)
_CASE_HAS_MEANING = re.compile(r"(?:(.)\1)+|[acgtu]{3}|.")  # genotypes, codons and single letters
_PROSE_GAP = re.compile(r"[\s,.!?:;…—–*'，。、！？।-]{0,8}")  # between two words: no number, table, markup or code
_LOOSE_GAP = re.compile(r"[^\d|=<>]{0,16}")  # what a plainly disordered run may have there

_INTERVAL = 2 * STEP
_LOOKBACK = 1000  # characters
_MAX_CHARACTERS_SINCE_LAST_WORD = 40

# The cheap test that rules out most text.
_SAMPLE_CHARACTERS = 100
_MIN_SAMPLE_WORDS = 8
_MAX_DISTINCT_SHARE = 0.7

# Running text in which words and phrases come again at once.
_REPEATED_PHRASES_LENGTHS = (50, 100)  # words
_IMMEDIATE_REPEAT = re.compile(r"(.{1,8}?)\1+", re.DOTALL)  # in a string with one character for each word
_MIN_PLAIN_GAP_SHARE = 0.85
_MIN_DISTINCT_WORDS = 8
_MIN_REPEATED_PHRASES = 5  # distinct ones, and distinct words in them

# A run of so many words, of which only so many differ. A loop seldom recovers, so the end asks for less.
_FEW_WORDS_ANYWHERE = {50: 4, 120: 8}
_FEW_WORDS_AT_END = {24: 2, 32: 4, 40: 4, 60: 6, 80: 9, 120: 12}
_MIN_VOCABULARY_SHARE = 0.7
_MAX_OTHER_WORDS = 3  # like sentences each name something new
_WORDS_PER_FUNCTION_WORD = 5
_MIN_DOUBLED_FUNCTION_WORDS = 3
_PAIRS_BEYOND_A_FIXED_ORDER = 3  # a fixed order of n words has n distinct pairs of neighbours

# A run in which most words repeat the one before.
_DOUBLED_WORDS_LENGTH = 60
_MIN_DISTINCT_DOUBLED_FUNCTION_WORDS = 2

# Order, marks and case that follow no rule.
_MIN_DISTINCT_GAPS = 5
_MIN_WORDS_IN_THREE_CASES = 2
_WORDS_PER_DISTINCT_CASELESS_WORD = 6
_WORDS_PER_ODD_SPELLING = 8
_MAX_REGULAR_DISTANCES = 3  # distinct distances between double spaces that columns can explain


class _Run:
    """The latest words of a text, and the gaps between them."""

    def __init__(self, matches: list[re.Match[str]]) -> None:
        self._matches = matches
        self.start = matches[0].start()
        self.end = matches[-1].end()
        self.spellings = [match[0] for match in matches]
        self.words = [spelling.lower() for spelling in self.spellings]

    @cached_property
    def gaps(self) -> list[str]:
        text = self._matches[0].string
        return [text[first.end() : second.start()] for first, second in pairwise(self._matches)]

    @cached_property
    def doubled_words(self) -> list[str]:
        """Each word that is followed by itself."""
        return [first for first, second in pairwise(self.words) if first == second]

    @property
    def has_prose_gaps(self) -> bool:
        return all(map(_PROSE_GAP.fullmatch, self.gaps))

    @property
    def is_one_line(self) -> bool:
        return not any("\n" in gap for gap in self.gaps)

    @property
    def has_function_words(self) -> bool:
        """Whether it has as many as sentences do."""
        return len(_function_words(self.words)) >= len(self.words) / _WORDS_PER_FUNCTION_WORD


class AperiodicLoop(LoopDetector):
    """Finds a run of words that goes round without repeating exactly."""

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.is_due(_INTERVAL):
            return
        text = window.text[: window.step_end]
        if not _ends_in_few_words(text):
            return
        matches = list(_WORD.finditer(text, max(0, len(text) - _LOOKBACK)))
        whole_words = matches[1:-1]  # the first and the last may be cut
        run = _run_of_repeated_phrases(whole_words, window)
        if run:
            yield Hit(run.start, len(text), f"{excerpt(text[run.start :])} says its words over and over.")
            return
        run = _run_of_few_words(whole_words, window) or _run_of_doubled_words(whole_words, window)
        if run:
            yield Hit(
                run.start, len(text), f"{excerpt(text[run.start : run.end])} goes on, with next to no other words."
            )


def _ends_in_few_words(text: str) -> bool:
    """Whether many of the latest words are the same. This rules out most text cheaply."""
    words = _WORD.findall(text[-_SAMPLE_CHARACTERS:].lower())
    return len(words) >= _MIN_SAMPLE_WORDS and len(set(words)) <= _MAX_DISTINCT_SHARE * len(words)


def _last_words(matches: list[re.Match[str]], length: int) -> _Run | None:
    return _Run(matches[-length:]) if len(matches) >= length else None


def _function_words(words: list[str]) -> list[str]:
    return [word for word in words if _FUNCTION_WORD.fullmatch(word)]


def _may_be_meant(run: _Run, window: Window) -> bool:
    return window.in_code_block(run.start) or window.discusses(SONG_TOPIC)


def _reaches_the_present(run: _Run, window: Window) -> bool:
    return window.step_end - run.end <= _MAX_CHARACTERS_SINCE_LAST_WORD


def _run_of_repeated_phrases(matches: list[re.Match[str]], window: Window) -> _Run | None:
    """The latest words, if they are running text whose words and phrases come again at once. Any language will do."""
    for length in _REPEATED_PHRASES_LENGTHS:
        run = _last_words(matches, length)
        if run and _is_running_text(run) and not _may_be_meant(run, window) and _repeats_unevenly(run.words):
            return run
    return None


def _is_running_text(run: _Run) -> bool:
    """Whether a run has a sentence's variety of words, with little but single spaces between them."""
    plain_gaps = run.gaps.count(" ") + run.gaps.count("")
    if plain_gaps < _MIN_PLAIN_GAP_SHARE * len(run.gaps):
        return False
    return run.has_prose_gaps and len(set(run.words)) >= _MIN_DISTINCT_WORDS


def _repeats_unevenly(words: list[str]) -> bool:
    """Whether half of the words are in immediate repeats, of many phrases that differ in length and in their copies."""
    one_character_each = "".join(chr(words.index(word)) for word in words)
    repeats = list(_IMMEDIATE_REPEAT.finditer(one_character_each))
    phrases = {repeat[1] for repeat in repeats}
    words_in_phrases = set("".join(phrases))
    if len(phrases) < _MIN_REPEATED_PHRASES or len(words_in_phrases) < _MIN_REPEATED_PHRASES:
        return False
    phrase_lengths = {len(phrase) for phrase in phrases}
    copy_counts = {len(repeat[0]) // len(repeat[1]) for repeat in repeats}
    if len(phrase_lengths) == 1 or len(copy_counts) == 1:
        return False
    words_in_repeats = sum(len(repeat[0]) for repeat in repeats)
    return words_in_repeats >= len(words) / 2


def _run_of_doubled_words(matches: list[re.Match[str]], window: Window) -> _Run | None:
    """The latest words, if they are prose that says each word several times over, function words included."""
    run = _last_words(matches, _DOUBLED_WORDS_LENGTH)
    if not run or len(run.doubled_words) < len(run.words) / 2:
        return None
    if not (_reaches_the_present(run, window) and run.has_prose_gaps and run.has_function_words):
        return None
    if len(set(_function_words(run.doubled_words))) < _MIN_DISTINCT_DOUBLED_FUNCTION_WORDS:
        return None
    return None if _may_be_meant(run, window) else run


def _run_of_few_words(matches: list[re.Match[str]], window: Window) -> _Run | None:
    """The latest words, if they are a loop in a handful of words."""
    sizes = _FEW_WORDS_AT_END if window.is_last else _FEW_WORDS_ANYWHERE
    for length, distinct in sizes.items():
        run = _last_words(matches, length)
        if run and _is_loop_in_few_words(run, distinct, window):
            return run
    return None


def _is_loop_in_few_words(run: _Run, distinct: int, window: Window) -> bool:
    """Whether so many distinct words make nearly all of a run, and in a way that no list or refrain does."""
    vocabulary = dict(Counter(run.words).most_common(distinct))
    if not _is_made_of(vocabulary, run.words):
        return False
    if not _reaches_the_present(run, window) or not all(map(_LOOSE_GAP.fullmatch, run.gaps)):
        return False
    if _is_disordered(run):
        return True
    if not run.has_prose_gaps:
        return False
    if _may_be_meant(run, window):
        return _is_ungrammatical(run, vocabulary) and _is_erratic(run)
    return _is_ungrammatical(run, vocabulary) or _is_erratic(run)


def _is_made_of(vocabulary: dict[str, int], words: list[str]) -> bool:
    """Whether nearly all the words are from this vocabulary, which has their counts. A space may be missing."""
    if sum(vocabulary.values()) < _MIN_VOCABULARY_SHARE * len(words):
        return False
    up_to_three_joined = re.compile(f"(?:{'|'.join(vocabulary)}){{1,3}}")
    other_words = [word for word in words if not up_to_three_joined.fullmatch(word)]
    return len(other_words) <= _MAX_OTHER_WORDS


def _is_ungrammatical(run: _Run, vocabulary: Collection[str]) -> bool:
    """Whether a run has the function words of sentences, but doubles them or keeps no order."""
    if not run.has_function_words:
        return False
    if len(_function_words(run.doubled_words)) >= _MIN_DOUBLED_FUNCTION_WORDS:
        return True
    pairs = {(first, second) for first, second in pairwise(run.words) if first in vocabulary and second in vocabulary}
    return len(pairs) >= len(vocabulary) + _PAIRS_BEYOND_A_FIXED_ORDER


def _is_disordered(run: _Run) -> bool:
    """Whether order, marks and case all follow no rule. Code and data have one for each, so this holds within them."""
    return _has_no_order(run.words) and _has_no_rule_for_marks(run) and _has_no_rule_for_case(run)


def _has_no_order(words: list[str]) -> bool:
    """Whether there are many distinct pairs of neighbours, among words that are mostly no codes."""
    distinct_pairs = set(pairwise(words))
    ordinary_words = [word for word in words if not _CASE_HAS_MEANING.fullmatch(word)]
    return len(distinct_pairs) >= len(words) / 4 and len(ordinary_words) >= len(words) / 2


def _has_no_rule_for_marks(run: _Run) -> bool:
    """Whether there are many kinds of gap, and a word does not decide the gap after it."""
    words_with_gaps = set(zip(run.words, run.gaps, strict=False))
    return len(set(run.gaps)) >= _MIN_DISTINCT_GAPS and len(words_with_gaps) >= len(run.words) / 3


def _has_no_rule_for_case(run: _Run) -> bool:
    """Whether words come in lower, title and upper case. In a script without case, one line of few words will do."""
    spellings = set(run.spellings)
    in_three_cases = [
        word for word in set(run.words) if len(word) > 1 and {word, word.title(), word.upper()} <= spellings
    ]
    if len(in_three_cases) >= _MIN_WORDS_IN_THREE_CASES:
        return True
    caseless = all(spelling == spelling.upper() == spelling.lower() for spelling in spellings)
    few_words = len(spellings) <= len(run.words) / _WORDS_PER_DISTINCT_CASELESS_WORD
    return caseless and few_words and run.has_prose_gaps and run.is_one_line


def _is_erratic(run: _Run) -> bool:
    """Whether a run's punctuation, spacing or case changes for no reason."""
    return _is_one_word_with_varied_gaps(run) or _has_erratic_spacing(run) or _has_erratic_case(run)


def _is_one_word_with_varied_gaps(run: _Run) -> bool:
    return len(set(run.words)) == 1 and len(run.words[0]) > 2 and len(set(run.gaps)) > 2


def _has_erratic_spacing(run: _Run) -> bool:
    """Whether double spaces come at irregular distances within one line. Those after a full stop do not count."""
    double_spaces = [index for index, gap in enumerate(run.gaps) if "  " in gap and "." not in gap]
    distances = {later - earlier for earlier, later in pairwise(double_spaces)}
    return len(distances) > _MAX_REGULAR_DISTANCES and run.is_one_line


def _has_erratic_case(run: _Run) -> bool:
    """Whether many words depart from their commonest spelling, other than to start a sentence."""
    spellings_by_word: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for gap, spelling in zip(run.gaps, run.spellings[1:], strict=True):
        word = spelling.lower()
        starts_sentence = spelling.istitle() and any(mark in gap for mark in ".!?:…\n")
        if not starts_sentence and not _CASE_HAS_MEANING.fullmatch(word):
            spellings_by_word[word][spelling] += 1
    odd_spellings = sum(counts.total() - max(counts.values()) for counts in spellings_by_word.values())
    return odd_spellings >= len(run.gaps) / _WORDS_PER_ODD_SPELLING
