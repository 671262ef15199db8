"""A loop with no period: a few words in any order, case and spacing, or whitespace of several kinds.

A list of coin tosses, moves or tags has as few words. But it spells and spaces them by a rule, and it is not made of
the words that hold sentences together. A refrain is, but keeps their order.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from tokenglass.diagnostics.detectors.loops.repetition import SONG_TOPIC, Repetition
from tokenglass.diagnostics.detectors.window import STEP, Detector, Hit, Window, excerpt

_HAN = "\u3040-\u30ff\u3400-\u9fff"
_INDIC = "\u0900-\u0963\u0971-\u0dff"  # whose vowel signs are no letters to `re`
_WORD = re.compile(rf"[{_HAN}]|[{_INDIC}]+|[^\W\d_{_HAN}]+(?:['’][^\W\d_]+)?")
_BETWEEN = re.compile(r"[\s,.!?:;…—–*'，。、！？।-]{0,8}")  # no number, table, markup or code
_LOOSE = re.compile(r"[^\d|=<>]{0,16}")  # what a plainly disordered run may have between its words
_AGAIN = re.compile(r"(.{1,8}?)\1+", re.DOTALL)
_CODES = re.compile(r"(?:(.)\1)+|[acgtu]{3}|.")  # in genotypes, codons and single letters, case has a meaning
_GLUE = re.compile(
    r"the|of|and|to|in|is|it|it's|that|this|i|i'm|you|we|he|she|they|was|are|am|be|for|with|as|but|so|let|me"
    r"|der|die|das|und|ist|ich|zu|les?|et|des|que|est|je|el|los|las|en|es|che|il|não|и|в|не|на|что|это|я"
    r"|[的是了我们这个在のはをにがで]"
).fullmatch
# So many words, of which only so many differ. A loop seldom recovers, so the end asks for less.
_AT_END, _ANYWHERE = ((24, 2), (32, 4), (40, 4), (60, 6), (80, 9), (120, 12)), ((50, 4), (120, 8))
_DOUBLED = 60  # words, most of which repeat the one before
_STAMMERED = 50, 100  # words of a sentence that goes on by fits and starts; each Han character counts as one
_BLANKS, _BLANK_AT_END, _BLANK = "\u200b\u200c\u200d\u2060\ufeff", 200, 1000  # characters


class AperiodicLoop(Detector):
    kind = "repetition"
    cause, advice = Repetition.cause, Repetition.advice

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.every(2 * STEP):
            return
        text, enough = window.text[: window.hi], _BLANK_AT_END if window.last else _BLANK
        if len(text) >= enough and not text[-enough:].translate(dict.fromkeys(map(ord, _BLANKS))).strip():
            if len(blanks := {*text[-enough:]}) > 1:
                yield Hit(len(text.rstrip("".join(blanks))), window.hi, "Whitespace goes on and on.")
            return
        if window.last and len(tail := text[-2 * enough :]) == 2 * enough and _is_litter(tail):
            yield Hit(window.hi - len(tail), window.hi, "Whitespace goes on and on, with a few stray marks.")
        if len({*(latest := _WORD.findall(text[-100:].lower()))}) > 0.7 * len(latest) or len(latest) < 8:
            return  # as most text does, cheaply
        words = list(_WORD.finditer(text, max(0, len(text) - 1000)))[1:-1]  # the first and the last may be cut
        for count in _STAMMERED:
            if len(run := words[-count:]) == count and _stammers(run, window):
                yield Hit(start := run[0].start(), window.hi, f"{excerpt(text[start:])} says its words over and over.")
                return
        for count, most in (*(_AT_END if window.last else _ANYWHERE), (_DOUBLED, 0)):
            if len(run := words[-count:]) == count and _is_loop(run, most, window):
                start, end = run[0].start(), run[-1].end()
                yield Hit(start, window.hi, f"{excerpt(text[start:end])} goes on, with next to no other words.")
                return


def _is_litter(text: str) -> bool:
    """A sparse drawing is not made with tabs."""
    marks = "".join(text.split())
    return len(marks) < len(text) / 25 and {*" \t\n"} <= {*text} and not any(map(str.isalnum, marks))


def _gaps(run: list[re.Match[str]]) -> list[str]:
    return [first.string[first.end() : second.start()] for first, second in pairwise(run)]


def _stammers(run: list[re.Match[str]], window: Window) -> bool:
    """In any language: running text in which many different words and phrases come again at once, unevenly often."""
    words, gaps = [word[0].lower() for word in run], _gaps(run)
    plain = sum(gap in ("", " ") for gap in gaps) >= 0.85 * len(gaps) and all(map(_BETWEEN.fullmatch, gaps))
    if not plain or len({*words}) < 8 or window.fenced(run[0].start()) or window.discusses(SONG_TOPIC):
        return False
    repeats = [*_AGAIN.finditer("".join(chr(words.index(word)) for word in words))]
    units, times = {each[1] for each in repeats}, {len(each[0]) // len(each[1]) for each in repeats}
    varied = len(units) >= 5 and len({*"".join(units)}) >= 5 and len(times) > 1 and len({*map(len, units)}) > 1
    return varied and sum(len(each[0]) for each in repeats) >= len(run) / 2


def _is_loop(run: list[re.Match[str]], most: int, window: Window) -> bool:
    """`most` words must make nearly all of the run; 0 asks instead that it says each word several times over."""
    words = [word[0].lower() for word in run]
    common, pairs = dict(Counter(words).most_common(most)), [*pairwise(words)]
    doubles = [first for first, second in pairs if first == second]
    if sum(common.values()) < 0.7 * len(run) if most else len(doubles) < len(run) / 2:
        return False
    joined = re.compile(f"(?:{'|'.join(common)}){{1,3}}").fullmatch  # a space may be missing
    if most and sum(not joined(word) for word in words) > 3:  # like sentences each name something new
        return False
    if not all(map(_LOOSE.fullmatch, gaps := _gaps(run))) or window.hi - run[-1].end() > 40:
        return False
    if most and _is_disordered([word[0] for word in run], gaps):
        return True
    if not all(map(_BETWEEN.fullmatch, gaps)):
        return False
    glue = len([*filter(_GLUE, words)]) >= len(run) / 5
    shuffled = sum({*pair} <= common.keys() for pair in {*pairs}) >= len(common) + 3
    stutters = len([*filter(_GLUE, doubles)]) >= 3 if most else len({*filter(_GLUE, doubles)}) >= 2
    ungrammatical = glue and (stutters or (bool(most) and shuffled))
    lone = len({*words}) == 1 and len(words[0]) > 2 and len({*gaps}) > 2
    erratic = bool(most) and (lone or _is_erratic([word[0] for word in run[1:]], gaps))
    if window.fenced(run[0].start()) or window.discusses(SONG_TOPIC):
        return ungrammatical and erratic
    return ungrammatical or erratic


def _is_disordered(words: list[str], gaps: list[str]) -> bool:
    """Order, marks and case all follow no rule. Code and data have one for each, so this holds within them too."""
    lower = [word.lower() for word in words]
    if len({*pairwise(lower)}) < len(words) / 4 or sum(not _CODES.fullmatch(word) for word in lower) < len(words) / 2:
        return False
    if len({*gaps}) < 5 or len({*zip(lower, gaps, strict=False)}) < len(words) / 3:
        return False
    caseless = all(word == word.upper() == word.lower() for word in words) and all(map(_BETWEEN.fullmatch, gaps))
    mixed = sum({word, word.title(), word.upper()} <= {*words} for word in {*lower} if len(word) > 1) >= 2
    return mixed or (caseless and "\n" not in "".join(gaps) and len({*words}) <= len(words) / 6)


def _is_erratic(words: list[str], gaps: list[str]) -> bool:
    """Case that follows no rule, or within a line, double spaces that follow none. Each word has the gap before it."""
    forms = defaultdict[str, Counter[str]](Counter)
    for word, gap in zip(words, gaps, strict=True):
        if not (word.istitle() and {*gap} & {*".!?:…\n"}) and not _CODES.fullmatch(word.lower()):
            forms[word.lower()][word] += 1
    wide = [at for at, gap in enumerate(gaps) if "  " in gap and "." not in gap]
    spaced = len({after - before for before, after in pairwise(wide)}) > 3 and "\n" not in "".join(gaps)
    return spaced or sum(each.total() - max(each.values()) for each in forms.values()) >= len(words) / 8
