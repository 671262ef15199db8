"""Scraps of other scripts in mostly Latin text, which tokens drawn from a whole vocabulary leave."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from tokenglass.diagnostics.detectors.window import character_at, character_before

# A text's "shape" has one letter for each of its characters: that of its script, a space, or a dot for anything else.
# Greek has no letter, because mathematics mixes it with everything.
_LATIN = "L"
_CJK = "J"
_HANGUL = "K"
_THAI = "T"
_LETTER_BY_UNICODE_NAME = {
    "LATIN": _LATIN,
    "CJK": _CJK,
    "HIRAGANA": _CJK,
    "KATAKANA": _CJK,
    "KATAKANA-HIRAGANA": _CJK,
    "IDEOGRAPHIC": _CJK,
    "HALFWIDTH": _CJK,
    "HANGUL": _HANGUL,
    "THAI": _THAI,
    "CYRILLIC": "C",
    "ARABIC": "A",
    "HEBREW": "H",
    "DEVANAGARI": "D",
}
_FLUSH_WITH_LATIN = (_CJK, _HANGUL, _THAI)  # these set Latin words against their own, with no space

_RUN_OF_ONE_SCRIPT = re.compile(r"(\w)\1*")
_CJK_CLAUSE = re.compile(f"{_CJK}{{8,}}")
_OPENERS = "\"'(<`「（"
_CLOSERS = "\"')>`」）"

_MAX_SCRAP = 3  # characters
_CHARACTERS_PER_RARE_LETTER = 30  # a script with fewer letters than one in so many is not a language of the text
TOO_MANY_SCRIPTS = 4


class StrayScripts(NamedTuple):
    starts: list[int]  # of each scrap
    inside_words: int  # how many runs of another script are glued to a word
    script_count: int


def find_stray_scripts(text: str) -> StrayScripts:
    """The scraps of other scripts in a text. There are none in a text that is really in another language."""
    if text.isascii():
        return StrayScripts([], inside_words=0, script_count=1)
    shape = "".join(map(_script_letter, text))
    scripts = set(shape) - {" ", "."}
    if not _is_mostly_latin(shape, scripts):
        return StrayScripts([], inside_words=0, script_count=len(scripts))
    starts = []
    inside_words = 0
    for run in _RUN_OF_ONE_SCRIPT.finditer(shape):
        if run[1] == _LATIN or _is_enclosed(text, run):
            continue
        if _touches_another_script(run) or _is_lone_scrap(run):
            starts.append(run.start())
        if _is_inside_a_word(text, run, len(scripts)):
            inside_words += 1
    return StrayScripts(starts, inside_words, len(scripts))


@lru_cache(maxsize=8192)
def _script_letter(character: str) -> str:
    if character == " ":
        return " "
    is_letter_or_mark = unicodedata.category(character).startswith(("L", "M"))
    if not is_letter_or_mark:
        return "."
    script_name = unicodedata.name(character, "?").split()[0]
    return _LETTER_BY_UNICODE_NAME.get(script_name, ".")


def _is_mostly_latin(shape: str, scripts: set[str]) -> bool:
    """Whether a quarter of the text is Latin, no other script has over a third, and it is not Chinese or Japanese."""
    if shape.count(_LATIN) < len(shape) / 4:
        return False
    if any(shape.count(script) > len(shape) / 3 for script in scripts - {_LATIN}):
        return False
    cjk_with_latin_terms = len(_CJK_CLAUSE.findall(shape)) >= 2 and scripts <= {_CJK, _LATIN}
    return not cjk_with_latin_terms


def _is_enclosed(text: str, run: re.Match[str]) -> bool:
    """Whether a run is quoted or bracketed. An end of the text counts as either, since it may cut the mark off."""
    return character_before(text, run.start()) in _OPENERS and character_at(text, run.end()) in _CLOSERS


def _touches_another_script(run: re.Match[str]) -> bool:
    shape = run.string
    neighbours = character_before(shape, run.start()) + character_at(shape, run.end())
    return neighbours.strip(" .") != ""


def _is_lone_scrap(run: re.Match[str]) -> bool:
    """Whether a run is short, and has no word of its own script before or after it."""
    shape = run.string
    script = run[1]
    in_phrase = shape.startswith(f" {script}", run.end()) or shape.endswith(f"{script} ", 0, run.start())
    return len(run[0]) <= _MAX_SCRAP and not in_phrase


def _is_inside_a_word(text: str, run: re.Match[str], script_count: int) -> bool:
    """Whether a run is glued to a word in a way that its script does not explain."""
    shape = run.string
    script = run[1]
    if script not in _FLUSH_WITH_LATIN or script_count >= TOO_MANY_SCRIPTS:
        return _touches_another_script(run)
    script_is_rare = shape.count(script) < len(shape) / _CHARACTERS_PER_RARE_LETTER
    return script_is_rare and character_before(text, run.start()).isalnum()
