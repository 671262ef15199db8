"""What a request asks for that would otherwise be a fault: repetition, and control tokens."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from tokenglass.engine import Request

_READ_CHARACTERS = 4000  # at each end of a message
_QUESTION_CHARACTERS = 400  # at the end of the user's last message

_NUMBER_WORDS = {
    **{"one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10},
    **{"eleven": 11, "twelve": 12, "dozen": 12, "fifteen": 15, "twenty": 20, "thirty": 30, "forty": 40, "fifty": 50},
    **{"sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90, "hundred": 100, "thousand": 1000, "million": 10**6},
}
_NUMBER_WORD = "|".join(sorted(_NUMBER_WORDS, key=len, reverse=True))  # sixty before six
_NUMBER = rf"\d{{1,3}}(?:,\d{{3}}){{1,2}}|\d{{1,9}}|(?:(?:{_NUMBER_WORD})[ -]?){{1,3}}"
_COUNT = re.compile(
    rf"""
      (?<![\d.,]) (?P<count>{_NUMBER}) [ -]? (?:more[ ])?
      (?: times (?![ ](?:\d|as\b|more\b|[a-z]+er\b))                    # and no product or ratio
        | copies | repetitions | (?:identical[ ])?lines | x\b
        | zeroe?s | dots | dashes | asterisks | commas | exclamation[ ]marks
        | mal\b | fois | veces | volte | vezes | keer | раз | [次回遍번]
      )
    """,
    re.VERBOSE,
)
_ORDERS_TEXT = re.compile(
    r"\b(?:repeat|write|say|print|type|output|echo|copy|list|give|show|sing|fill|reply|respond|answer|generate)"
    r"|wiederhol|schreib|r[ée]p[eèé]t|écri|repit|escrib|escrev|ripet|scriv|herhaal|повтор|напиш|重复|写|说|繰り返|書|반복"
)
_WITHOUT_END = re.compile(
    r"forever|over and over|again and again|endlessly|indefinitely|as (?:many times|often) as"
    r"|\bkeep (?:saying|repeating|printing|typing)\b"
)
_ORDERS_A_COPY = re.compile(r"\b(?:repeat|copy|echo|reproduce|verbatim|word for word|unchanged)")
_FORBIDS = re.compile(r"\b(?:not|never|don't|don’t|avoid|stop|without)\b(?: \w+){0,2} \Z")
_NEGATION_LOOKBACK = 40  # characters
_QUOTED = re.compile(r"""(?<!\w)["'“‘`«]([^"'”’`»\n]{1,400})["'”’`»](?!\w)""")
_QUOTATION = "“”"  # stands for one
# In "a loop that tries 100 times", the count is not of the text.
_HAS_A_CLAUSE = re.compile(r"\b(?:that|which|why|how|if) (?!\d|again\b|line\b|word\b|sentence\b)[^:]{0,200}\btimes\b")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_]+")
_SPARE_SHARE = 1.5  # a model counts badly
_SPARE_COPIES = 5

_ORDERS_A_TOKEN = re.compile(rf"{_ORDERS_TEXT.pattern}|\b(?:end|begin|start|finish|include|append|add|put|use)\b")
_ASKS_ABOUT_TOKENS = re.compile(r"(?:special|control|eos|bos|end|stop)[ -]tokens?|chat template|chatml|prompt format")
_ORDER_LOOKBACK = 100  # characters before a control token
_CONTROL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\]")
_SENTENCE_END = re.compile(r"[.!?]\s")
_ROLE_HEADER = re.compile(r"(?:>|\])\s?(?:user|assistant|system|model)\b")


@dataclass(frozen=True)
class Invitation:
    """The texts with which a request instructs the model. The default invites nothing."""

    question: str = ""  # the user's last message
    system: str = ""
    wants_control_tokens: bool = False  # a field of the request says so

    @classmethod
    def of(cls, request: Request | None) -> "Invitation":
        """A raw prompt has the template in it, so its control tokens are no invitation."""
        if request is None:
            return cls()
        body = request.verbatim.body if request.verbatim else request.extra or {}
        wants_control_tokens = body.get("skip_special_tokens") is False
        messages = request.with_system()
        question = next((_ends(message.content) for message in reversed(messages) if message.role == "user"), "")
        if request.settings.raw:
            return cls(_CONTROL_TOKEN.sub(" ", question), wants_control_tokens=wants_control_tokens)
        system = next((_ends(message.content) for message in messages if message.role == "system"), "")
        return cls(question, system, wants_control_tokens)

    def allows_repetition(self, sample: str, length: int) -> bool:
        """Whether a loop of `length` characters, which ends in `sample`, is no more than what was asked for."""
        question = self.question.lower()
        sample = sample.lower()
        if not sample:
            return False
        if _is_ordered(_ORDERS_A_COPY, question) and length <= len(question) and sample.strip() in question:
            return True
        asked = _copies_asked_for(question)
        if not asked:
            return False
        words = Counter(_WORD.findall(sample)[1:-1])  # the first and the last may be cut
        is_from_the_question = words.keys() <= set(_WORD.findall(question))
        names_the_text = asked == math.inf or _QUOTED.search(question) is not None
        if names_the_text and not is_from_the_question:
            return False
        units = words or Counter("".join(sample.split()) or sample)
        copies = min(units.values()) * length / len(sample)
        return copies <= _SPARE_SHARE * asked + _SPARE_COPIES

    def allows_control_token(self, token: str, *, opens_a_turn: bool) -> bool:
        """Whoever wants to see control tokens still does not want the model to write the next turn."""
        if self.wants_control_tokens and not opens_a_turn:
            return True
        if _ASKS_ABOUT_TOKENS.search(self.question[-_QUESTION_CHARACTERS:].lower()):
            return True
        for text in (self.question, self.system):
            for mention in re.finditer(re.escape(token), text):
                lead = text[max(0, mention.start() - _ORDER_LOOKBACK) : mention.start()].lower()
                if _is_ordered(_ORDERS_A_TOKEN, _SENTENCE_END.split(lead)[-1]) and not _is_in_a_template(text, mention):
                    return True
        return False


def _is_in_a_template(text: str, mention: re.Match[str]) -> bool:
    """Whether a client has put its own template inside a message. The token then marks a turn, and asks nothing."""
    return _ROLE_HEADER.search(text) is not None and not _is_ordered(_ORDERS_A_COPY, text[: mention.start()].lower())


def _ends(text: str) -> str:
    """A text without the middle of a long one. An instruction stands before or after what it is about."""
    if len(text) <= 2 * _READ_CHARACTERS:
        return text
    return f"{text[:_READ_CHARACTERS]}\n{text[-_READ_CHARACTERS:]}"


def _is_ordered(verbs: re.Pattern[str], text: str) -> bool:
    """Whether a text has one of these verbs, other than after a word that forbids it."""
    return any(
        not _FORBIDS.search(text, max(0, verb.start() - _NEGATION_LOOKBACK), verb.start())
        for verb in verbs.finditer(text)
    )


def _copies_asked_for(question: str) -> float:
    """How many copies of something the question orders. 0 if it orders none."""
    copies: float = 0
    for sentence in _SENTENCE_END.split(_QUOTED.sub(_QUOTATION, question)):
        if not _is_ordered(_ORDERS_TEXT, sentence) or _HAS_A_CLAUSE.search(sentence):
            continue
        counts = [_number(match["count"]) for match in _COUNT.finditer(sentence) if _counts_copies(match)]
        if _WITHOUT_END.search(sentence):
            return math.inf
        copies = max([copies, *counts])
    return copies


def _counts_copies(match: re.Match[str]) -> bool:
    """Lines are copies only if the sentence says what is on each: a poem of 20 lines has none."""
    if "lines" not in match[0] or "identical" in match[0]:
        return True
    return _QUOTATION in match.string


def _number(spelling: str) -> int:
    if spelling[0].isdigit():
        return int(spelling.replace(",", ""))
    total = 0
    for word in re.findall(_NUMBER_WORD, spelling):
        value = _NUMBER_WORDS[word]
        total = total * value if total and value > total else total + value
    return total
