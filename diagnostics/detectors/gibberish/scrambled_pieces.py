"""Word pieces in no order: the look of sampling from the whole vocabulary."""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.gibberish import GibberishDetector
from tokenglass.diagnostics.detectors.gibberish.stray_scripts import TOO_MANY_SCRIPTS, StrayScripts, find_stray_scripts
from tokenglass.diagnostics.detectors.window import Hit, Window, topic

_CONTEXT = 80  # characters on each side of a step
_MIN_WORDS = 8
_TOPIC = topic(r"suffix|endings|subword|tokeni[sz]|cipher|gibberish|password|mnemonic|abbreviat|keyword|tags|skills")
_CODE = re.compile(r"```|>>> |\\(?:n|x[0-9a-f]{2})")

_GRAMMAR_WORDS = frozenset("the of and to is in that for with are it as or you be this from by means".split())  # noqa: SIM905
_WORDS_PER_GRAMMAR_WORD = 12  # a text with more than one in so many has grammar

# A small word that leads to nothing but punctuation.
_DANGLING_WORD = re.compile(r"\b(?:[Tt]he|of|and|to|in|is) [,.;:)](?= )")
_MIN_DANGLING_WORDS = 4
_MAX_SMALL_WORD = 3  # characters
_MIN_SMALL_WORD_SHARE = 0.8

_CONSONANT = "[b-df-hj-np-tv-xz]"
_KEYBOARD_MASH = re.compile(
    rf"""
    (?<=[ ])
    (?: {_CONSONANT}{{4,}}                                  # no vowel
      | [a-z]* (?: q[b-tv-z] | {_CONSONANT}{{6}} ) [a-z]*   # a cluster that cannot be spoken
    )
    (?=[ ])
    """,
    re.VERBOSE,
)
_MIN_MASHED_WORDS = 8
_MIN_MASHED_SHARE = 0.4

# Word endings that a vocabulary holds as pieces and that are not words in the common Latin-script languages.
_LOOSE_ENDING = re.compile(
    r"(?<= )(?:ation\w{0,4}|[ai]tions?|tions?|sions?|ously|ous|ibl[ey]|ibility|ances?|ences?|ments|ment|isms?|ists|ual"
    r"|ually|ities|ity|iz(?:e|ed|es|ing|ation)|ness|ings?|ives?|ical(?:ly)?|ially|ial|ated|ating|ately|ured?|ures|ough"
    r"|ould|ight|ious|ient|ients|ents|ently|ship|ely|edly|ingly|ful|ified|ifier|ology|ators?|atory|ics|ies|ied|ers"
    r"|ens|ance|ancy|ency|ary|ory|ish|ward|ected|ection|uction|ution|ople|ween|ierte?|ungen|ción|mente)(?= )"
)
_JOINED_WORDS = re.compile(
    r"""
    (?<=[ ])
    (?: [a-z]{3,}[A-Z][A-Za-z]  # a capital inside
      | [A-Za-z][a-z]{13}       # very long
      | [a-z]{4,}\d\d
    )
    """,
    re.VERBOSE,
)
_KINDS_OF_JUNK = (
    re.compile(r"[a-z]{2}[A-Z]"),  # glued pieces
    re.compile(r"[)\]}][A-Za-z]{2}|[)\]}][{\[]['\" ]"),  # text straight after a closing bracket
    re.compile(r"(?<= )[)\]}]|[(\[{](?= )"),  # a bracket with a space on its inner side
    re.compile(r",,|;;|[,;(\[{][-.,;=]|[#@$^~\\](?= )"),  # stray punctuation
    re.compile(r"(?<=[a-z])[._(][A-Za-z]|(?<= )[._][A-Za-z]"),  # scraps of identifiers
)

# A fragment is a loose ending or a scrap of another script.
_SOME_FRAGMENTS = 2
_MANY_FRAGMENTS = 4
_MIN_SIGNS = 5
_MAX_SIGNS_FROM_GLUED_SCRIPTS = 3

# Pieces drawn at random are long and all different, take capitals by chance, and seldom include a comma.
_MIN_RANDOM_WORDS = 16
_MIN_CHARACTERS_PER_RANDOM_WORD = 7
_WORDS_PER_CAPITAL = 7
_WORDS_PER_LOWER_CASE_WORD = 3


class ScrambledPieces(GibberishDetector):
    """Finds a jumble of word pieces, symbols or scripts."""

    def scan(self, window: Window) -> Iterator[Hit]:
        offset = max(0, window.step_start - _CONTEXT)
        text = window.text[offset : window.step_end + _CONTEXT]
        words = text.split()
        if len(words) < _MIN_WORDS:
            return
        grammar_words = sum(map(_GRAMMAR_WORDS.__contains__, words))
        has_grammar = grammar_words > len(words) / _WORDS_PER_GRAMMAR_WORD
        if has_grammar and " , " not in text:
            return
        if window.in_code_block(offset) or window.in_code_block(window.step_end) or _CODE.search(text):
            return
        places = _dangling_places(text, words) if has_grammar else _scrambled_places(text, words)
        if not places or window.discusses(_TOPIC):
            return
        start = text.rfind(" ", 0, min(places)) + 1
        end = text.find(" ", max(places))
        if end < 0:
            end = len(text)
        yield Hit(offset + start, offset + end, "The text is a jumble of word pieces, symbols or scripts.")


def _distinct_places(pattern: re.Pattern[str], text: str) -> list[int]:
    """Where each distinct match last starts."""
    starts = {match[0]: match.start() for match in pattern.finditer(text)}
    return list(starts.values())


def _dangling_places(text: str, words: list[str]) -> list[int]:
    """Where small words lead to nothing but punctuation, if only the commonest tokens are left in the text."""
    places = _distinct_places(_DANGLING_WORD, text)
    if len(places) < _MIN_DANGLING_WORDS:
        return []
    small_words = [word for word in words if len(word) <= _MAX_SMALL_WORD]
    return places if len(small_words) >= _MIN_SMALL_WORD_SHARE * len(words) else []


def _scrambled_places(text: str, words: list[str]) -> list[int]:
    """Where the text is odd, if it is odd in enough independent ways; code and word lists are odd in only one."""
    mashed_words = _distinct_places(_KEYBOARD_MASH, text)
    if len(mashed_words) >= max(_MIN_MASHED_WORDS, _MIN_MASHED_SHARE * len(words)):
        return mashed_words

    endings = _distinct_places(_LOOSE_ENDING, text)
    if len(endings) >= _MANY_FRAGMENTS:
        return endings

    strays = find_stray_scripts(text)
    fragments = endings + strays.starts
    if _looks_drawn_at_random(text, words):
        places = fragments + _distinct_places(_JOINED_WORDS, text)
        if len(places) + strays.inside_words >= _SOME_FRAGMENTS:
            return places
    if len(fragments) < _SOME_FRAGMENTS:
        return []

    places = list(fragments)
    signs = _count_signs(text, endings, strays)
    for pattern in _KINDS_OF_JUNK:
        junk = _distinct_places(pattern, text)
        if junk:
            places += junk
            signs += 1
    return places if signs >= _MIN_SIGNS else []


def _count_signs(text: str, endings: list[int], strays: StrayScripts) -> int:
    """In how many ways brackets, fragments and scripts show gibberish. More of one thing counts again."""
    unmatched_brackets = sum(abs(text.count(opener) - text.count(closer)) for opener, closer in ("()", "[]", "{}"))
    signs = [
        unmatched_brackets >= 2,
        len(endings) >= _SOME_FRAGMENTS,
        len(endings) + len(strays.starts) >= _MANY_FRAGMENTS,
        strays.script_count >= TOO_MANY_SCRIPTS - 1,
        strays.script_count >= TOO_MANY_SCRIPTS,
    ]
    return signs.count(True) + min(strays.inside_words, _MAX_SIGNS_FROM_GLUED_SCRIPTS)


def _looks_drawn_at_random(text: str, words: list[str]) -> bool:
    """Whether the words are long and all different, in mixed case, with next to no pause or line break."""
    count = len(words)
    if count < _MIN_RANDOM_WORDS or len(text) < _MIN_CHARACTERS_PER_RANDOM_WORD * count:
        return False
    if len(set(words)) < count or text.count("\n") > 1:
        return False
    if "://" in text or '="' in text:  # links and markup make words long too
        return False
    capitalised = [word for word in words if word[0].isupper()]
    lower_case = [word for word in words if word.isalpha() and word.islower()]
    pauses = [word for word in words if word[-1] in ",.:;"]
    mixed_case = (
        len(capitalised) >= count / _WORDS_PER_CAPITAL and len(lower_case) >= count / _WORDS_PER_LOWER_CASE_WORD
    )
    return mixed_case and len(pauses) <= 1
