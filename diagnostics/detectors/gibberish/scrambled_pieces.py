"""Tokens in no order: the look of sampling from a broken distribution."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, topic

_REACH = 80
_GRAMMAR = frozenset(re.findall(r"\w+", "the of and to is in that for with are it as or you be this from by means"))
# Word endings that a vocabulary holds as pieces and that are not words in the common Latin-script languages.
_ENDING = re.compile(
    r"(?<= )(?:ation\w{0,4}|[ai]tions?|tions?|sions?|ously|ous|ibl[ey]|ibility|ances?|ences?|ments|ment|isms?|ists|ual"
    r"|ually|ities|ity|iz(?:e|ed|es|ing|ation)|ness|ings?|ives?|ical(?:ly)?|ially|ial|ated|ating|ately|ured?|ures|ough"
    r"|ould|ight|ious|ient|ients|ents|ently|ship|ely|edly|ingly|ful|ified|ifier|ology|ators?|atory|ics|ies|ied|ers"
    r"|ens|ance|ancy|ency|ary|ory|ish|ward|ected|ection|uction|ution|ople|ween|ierte?|ungen|ción|mente)(?= )"
)
_JUNK = tuple(
    re.compile(pattern)
    for pattern in (
        r"[a-z]{2}[A-Z]",  # glued pieces
        r"[)\]}][A-Za-z]{2}|[)\]}][{\[]['\" ]",
        r"(?<= )[)\]}]|[(\[{](?= )",
        r",,|;;|[,;(\[{][-.,;=]|[#@$^~\\](?= )",
        r"(?<=[a-z])[._(][A-Za-z]|(?<= )[._][A-Za-z]",
    )
)
_HUMP = re.compile(r"(?<= )(?:[a-z]{3,}[A-Z][A-Za-z]|[A-Za-z][a-z]{13}|[a-z]{4,}\d\d)")
_DANGLING = re.compile(r"\b(?:[Tt]he|of|and|to|in|is) [,.;:)](?= )")
_CODE = re.compile(r"```|>>> |\\(?:n|x[0-9a-f]{2})")
_MASH = re.compile(r"(?<= )(?:[b-df-hj-np-tv-xz]{4,}|[a-z]*(?:q[b-tv-z]|[b-df-hj-np-tv-xz]{6})[a-z]*)(?= )")
_SCRIPT_RUN = re.compile(r"(\w)\1*")
_TOPIC = topic(r"suffix|endings|subword|tokeni[sz]|cipher|gibberish|password|mnemonic|abbreviat|keyword|tags|skills")
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HALFWIDTH")
_SCRIPTS = dict.fromkeys(_EAST_ASIAN, "J") | {
    "LATIN": "L",
    "HANGUL": "K",
    "CYRILLIC": "C",
    "ARABIC": "A",
    "HEBREW": "H",
    "THAI": "T",
    "DEVANAGARI": "D",
}


@lru_cache(maxsize=8192)
def _script(character: str) -> str:
    """One letter for a script. Greek is left out, because mathematics mixes it with everything."""
    if unicodedata.category(character)[0] in "LM":
        return _SCRIPTS.get(unicodedata.name(character, "?").split()[0], ".")
    return " " if character == " " else "."


class ScrambledPieces(Detector):
    kind = "gibberish"
    cause = (
        "The logits are close to noise: damaged weights, a backend fault, the wrong tokenizer or a very high --temp."
    )
    advice = "Run `tokenglass why`, or try again with --temp 0 -ngl 0 to rule out sampling and the GPU."
    explained_by = ("marker_leak", "mojibake", "repetition", "missing_spaces")

    def scan(self, window: Window) -> Iterator[Hit]:
        start = max(0, window.lo - _REACH)
        text = window.text[start : window.hi + _REACH]
        words = text.split()
        grammatical = sum(map(_GRAMMAR.__contains__, words)) > len(words) / 12
        if len(words) < 8 or (grammatical and " , " not in text):
            return
        if window.fenced(start) or window.fenced(window.hi) or _CODE.search(text):
            return
        marks = _dangling(text, words) if grammatical else _scrambled(text, words)
        if marks and not window.discusses(_TOPIC):
            first = text.rfind(" ", 0, min(marks)) + 1
            last = text.find(" ", max(marks))
            end = start + (len(text) if last < 0 else last)
            yield Hit(start + first, end, "The text is a jumble of word pieces, symbols or scripts.")


def _dangling(text: str, words: list[str]) -> list[int]:
    """Where only the commonest tokens are left: small words that lead to nothing but punctuation."""
    marks = _distinct(_DANGLING, text)
    return marks if len(marks) >= 4 and sum(len(word) <= 3 for word in words) >= 0.8 * len(words) else []


def _scrambled(text: str, words: list[str]) -> list[int]:
    """Where the text is odd, if it is odd in enough independent ways; code and word lists are odd in only one."""
    mash = _distinct(_MASH, text)
    if len(mash) >= max(8, 0.4 * len(words)):
        return mash
    endings = _distinct(_ENDING, text)
    if len(endings) >= 4:
        return endings
    strays, glued, scripts = ([], 0, 1) if text.isascii() else _stray_scripts(text)
    evidence = endings + strays
    if _unpunctuated(text, words) and len(evidence + (humps := _distinct(_HUMP, text))) + glued >= 2:
        return evidence + humps
    if len(evidence) < 2:
        return []
    junk = [found for pattern in _JUNK if (found := _distinct(pattern, text))]
    unbalanced = sum(abs(text.count(opener) - text.count(closer)) for opener, closer in ("()", "[]", "{}")) >= 2
    ways = (
        len(junk)
        + unbalanced
        + (len(endings) >= 2)
        + (len(evidence) >= 4)
        + (scripts >= 3)
        + (scripts >= 4)
        + min(glued, 3)
    )
    return evidence + [mark for found in junk for mark in found] if ways >= 5 else []


def _unpunctuated(text: str, words: list[str]) -> bool:
    """Pieces drawn at random are long and all different, take capitals by chance, and seldom include a comma."""
    count = len(words)
    if count < 16 or len(text) < 7 * count or len(set(words)) < count or text.count("\n") > 1:
        return False
    if "://" in text or '="' in text:  # links and markup make words long too
        return False
    capitals, small = sum(word[0].isupper() for word in words), sum(word.isalpha() and word.islower() for word in words)
    pauses = sum(word[-1] in ",.:;" for word in words)
    return capitals >= count / 7 and small >= count / 3 and pauses <= 1


def _distinct(pattern: re.Pattern[str], text: str) -> list[int]:
    return list({match[0]: match.start() for match in pattern.finditer(text)}.values())


def _stray_scripts(text: str) -> tuple[list[int], int, int]:
    """Scraps of other scripts in mostly Latin text: their places, how many are inside a word, and the scripts seen."""
    shape = "".join(map(_script, text))
    scripts = set(shape) - {" ", "."}
    if shape.count("L") < len(shape) / 4 or any(shape.count(other) > len(shape) / 3 for other in scripts - {"L"}):
        return [], 0, len(scripts)
    if len(re.findall("J{8,}", shape)) >= 2 and scripts <= {"J", "L"}:  # whole clauses, with Latin terms between them
        return [], 0, len(scripts)
    strays, glued = [], 0
    for run in _SCRIPT_RUN.finditer(shape):
        start, end = run.span()
        if run[1] == "L" or (text[start - 1 : start] in "\"'(<`「（" and text[end : end + 1] in "\"')>`」）"):
            continue
        neighbours = (shape[start - 1 : start] + shape[end : end + 1]).strip(" .")
        in_phrase = shape.startswith(" " + run[1], end) or shape.endswith(run[1] + " ", 0, start)
        if neighbours or (end - start <= 3 and not in_phrase):
            strays.append(start)
        # Chinese, Japanese, Korean and Thai set Latin words flush against their own.
        if run[1] not in "JKT" or len(scripts) >= 4:
            glued += bool(neighbours)
        elif shape.count(run[1]) < len(shape) / 30:
            glued += text[start - 1 : start].isalnum()
    return strays, glued, len(scripts)
