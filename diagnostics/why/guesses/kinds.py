"""The kinds of text that can state a fact: how each is spelt, and when two spellings state the same."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from difflib import SequenceMatcher

_ALPHABETS = [chr(code) for code in range(0x2000)]  # every script with capitals or with vowel signs
_CAPITALS = "".join(character for character in _ALPHABETS if character.isupper())
_MARKS = "".join(character for character in _ALPHABETS if unicodedata.category(character).startswith("M"))
HAN = "\u3400-\u9fff"
_HIRAGANA = "\u3040-\u309f"
_KATAKANA = "\u30a0-\u30ff"
_LETTER = rf"(?:[^\W\d_{HAN}{_HIRAGANA}{_KATAKANA}]|[{_MARKS}])"  # of a script that puts spaces between its words

_PARTICLE = r"(?:van|von|de|der|den|del|da|di|du|la|le|bin|ibn|al)"
_INITIAL = rf"[{_CAPITALS}]\.(?= ?[{_CAPITALS}])"
_CAPITALISED = rf"(?!I\b)(?:[OD]['’])?[{_CAPITALS}]{_LETTER}*(?:-[{_CAPITALS}]{_LETTER}*)*"
_NAME_WORD = rf"(?:{_INITIAL} ?)*{_CAPITALISED}"
_NUMBER_WORDS = {
    word: value
    for value, word in enumerate(("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"), start=2)
} | {"eleven": 11, "twelve": 12}
_THOUSANDS_SEPARATOR = re.compile(r"[,.](?=\d{3}(?!\d))")

# Two words are variants, as Tolstoy and Tolstoi are, if they are this long and this alike.
_SHORTEST_VARIANT = 5
_VARIANT_LIKENESS = 0.8
_SHORTEST_STEM = 4  # a word that only adds an ending to so many letters is a form of the same word


@dataclass(frozen=True)
class Kind:
    """A way to state a fact. Only a text of the same kind can be its rival: "Paris" or "The" is a choice of wording."""

    pattern: re.Pattern[str]
    joiner: re.Pattern[str]  # what may follow a match and still lead to more of it
    same: Callable[[str, str], bool]


def plain_words(text: str) -> list[str]:
    """The words and numbers of a text, without case and accents."""
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    unaccented = re.sub("[\u0300-\u036f]", "", decomposed)
    return _WORD_OR_NUMBER.findall(unicodedata.normalize("NFC", unaccented))


def standing_alone(text: str) -> re.Pattern[str]:
    """A pattern for this text, where it is not a part of a longer word or number."""
    return re.compile(rf"(?<!{_LETTER}|\d){re.escape(text)}(?!{_LETTER}|\d)")


def _spelt_alike(first: str, second: str) -> bool:
    """Whether two plain words are one word, but for about a letter."""
    if first == second:
        return True
    shorter, longer = sorted((first, second), key=len)
    if len(shorter) < _SHORTEST_VARIANT or len(longer) - len(shorter) > 1 or first[0] != second[0]:
        return False
    return SequenceMatcher(None, first, second).ratio() >= _VARIANT_LIKENESS


def _same_word(first: str, second: str) -> bool:
    """Whether two words are forms or spellings of one."""
    shorter, longer = sorted(("".join(plain_words(word)) for word in (first, second)), key=len)
    only_adds_ending = len(shorter) >= _SHORTEST_STEM and longer.startswith(shorter)
    return only_adds_ending or _spelt_alike(shorter, longer)


def _same_name(first: str, second: str) -> bool:
    """Whether one name is the other, or a part or an abbreviation of it."""
    shorter, longer = sorted((plain_words(first), plain_words(second)), key=len)
    if not shorter:
        return False
    initials = "".join(word[0] for word in longer)
    if len(longer) > 1 and "".join(shorter) in (initials, "".join(longer)):
        return True
    *forenames, last = shorter
    if not any(_spelt_alike(last, other) for other in longer):
        return False
    return all(any(_stands_for(word, other) for other in longer) for word in forenames)


def _stands_for(word: str, other: str) -> bool:
    """Whether two words of names are the same, or one is the other's initial."""
    return word == other[0] or other == word[0] or _spelt_alike(word, other)


def _value(number: str) -> Decimal | None:
    """What a number stands for. None for one with several points, such as a version."""
    if number in _NUMBER_WORDS:
        return Decimal(_NUMBER_WORDS[number])
    digits = _THOUSANDS_SEPARATOR.sub("", number) if "," in number else number
    digits = digits.replace(",", ".")
    return Decimal(digits) if digits.count(".") <= 1 else None


def _same_number(first: str, second: str) -> bool:
    """Whether two numbers are equal, or one is the other with fewer decimals."""
    first_value = _value(first)
    second_value = _value(second)
    if first_value is None or second_value is None:
        return first == second
    coarser_exponent = max(int(value.as_tuple().exponent) for value in (first_value, second_value))
    return abs(first_value - second_value) < Decimal(10) ** coarser_exponent


_WORD = rf"{_LETTER}+|[{HAN}]+(?:·[{HAN}]+)*|[{_KATAKANA}]+"
_DIGITS = r"\d+(?:[.,]\d+)*"
_WORD_OR_NUMBER = re.compile(f"{_WORD}|{_DIGITS}")

NAME = Kind(
    pattern=re.compile(rf"(?<!{_LETTER}){_NAME_WORD}(?: (?:{_PARTICLE} )*{_NAME_WORD})*"),
    joiner=re.compile(rf"[-. ]?|(?: {_PARTICLE})+ ?"),
    same=_same_name,
)
NUMBER = Kind(
    pattern=re.compile(rf"(?<!{_LETTER})(?<![\d#])(?:{_DIGITS}|(?:{'|'.join(_NUMBER_WORDS)})\b)"),
    joiner=re.compile("[.,]?"),
    same=_same_number,
)
# Any other word. It counts only where it is the answer to a question.
WORD = Kind(pattern=re.compile(_WORD), joiner=re.compile("·?"), same=_same_word)
