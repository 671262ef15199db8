"""The places where a reply states a fact of its own: names, numbers, and the word that answers a question."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses.kinds import HAN, NAME, NUMBER, WORD, Kind, plain_words, standing_alone
from tokenglass.engine.text.parser import Part, Reasoning, is_field_reasoning, unmarked

NameTest = Callable[[str], bool]  # whether a word has a capital wherever in a sentence it stands

# In what these ask for, a name or a number is the model's to choose.
_ASKS_FOR_INVENTION = re.compile(
    r"""
      \b(?:write|tell|compose|create|generate|give|make)\b [^.?!\n]{0,20}? \b(?:an?|some|another)\b [^.?!\n]{0,30}?
      \b(?:story|stories|tale|fable|poems?|haiku|limerick|sonnet|song|lyrics|jokes?|dialogue|scene)\b
    | \b(?:make\ up|invent\ an?|brainstorm|role-?play|random\ (?:number|name)s?)\b
    | \bsuggest\b [^.?!\n]{0,30}? \bnames?\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NOT_PROSE = re.compile(
    r"""
      (?P<fence>`{3,}|~{3,}) .*? (?:(?P=fence)|\Z)     # a block of code
    | ^[ \t]* (?:import|from\ \S+\ import|def|class|return|const|let|var|\#include)\ [^\n]*   # code with no fence
    | ^[ \t]* [a-z_][\w.]+ (?:\ =\ |\() [^\n]*             # the same: an assignment or a call
    | `[^`\n]+`                                        # inline code
    | \b\w+://\S+                                      # an address
    | ^[ \t#*]* \d+[.)] (?=[ *]+\S)                    # the number of a list's item
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_TITLE = re.compile(r"^(?:#+ .*|[^\w\n]*\*\*[^*\n]+|[^\n:.,]+(?=:))", re.MULTILINE)  # or the label of an item
_IN_MID_SENTENCE = re.compile(r"[\w,;] [*_(]*\Z")
_AFTER_INTERJECTION = (",", "!", "?", "..", "…", "，", "、")
_LOOK_AROUND = 8  # characters, which is enough for the two above
_SENTENCE_END = re.compile(r"[.!?](?=\s|\Z)|[。！？।\n]")
_QUESTION_MARK = re.compile("[?？؟]")
_GERMAN_WORDS = {"der", "die", "das", "und", "ist", "ein", "eine", "nicht", "mit", "sich", "wurde", "sind"}
_FEWEST_GERMAN_WORDS = 3
# A sentence restates the question if it takes at least this share of its words from it.
_RESTATED_SHARE = 0.6


@dataclass(frozen=True)
class Claim:
    """Some characters of a reply that state a fact."""

    kind: Kind
    text: str
    start: int
    opens_sentence: bool = False  # any word has a capital there
    repeated_at: int | None = None  # for one in the reasoning: where the answer repeats it

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass
class Passage:
    """A reply and what it was given. `prose` and `answer` are as long as `text`, with spaces for what they omit."""

    text: str
    prose: str  # the reasoning and the answer, without markers, tool calls and code
    answer: str  # the same without the reasoning
    prefix_length: int  # of the start of `text`, which the model was given
    given: str  # all the messages and tools
    question: str  # the user's last message
    has_field_reasoning: bool  # a server sent reasoning apart, so the markers in `text` are not the model's

    @classmethod
    def of(cls, recording: Recording) -> "Passage":
        request = recording.request
        messages = request.with_system()
        questions = [message.content for message in messages if message.role == "user"]
        opener_length = len(recording.opener)
        prose = unmarked(recording.parts)[opener_length:]
        answer = "".join(map(_answer_in, recording.parts))[opener_length:]
        given = [message.content for message in messages]
        given.append(request.settings.tools or "")
        if recording.prompt and recording.prompt.text:  # a template may add a system prompt, or the date
            given.append(recording.prompt.text)
        return cls(
            text=recording.text,
            prose=_blanked(_NOT_PROSE, prose),
            answer=_blanked(_NOT_PROSE, answer),
            prefix_length=len(recording.prompt.prefix) if recording.prompt else 0,
            given="\n".join(given),
            question=questions[-1] if questions else "",
            has_field_reasoning=any(map(is_field_reasoning, recording.parts)),
        )

    @cached_property
    def mentioned(self) -> set[str]:
        """The plain words of the prompt and of the whole reply."""
        return set(plain_words(f"{self.given}\n{self.prose}"))


def find_claims(passage: Passage, is_name: NameTest) -> list[Claim]:
    """The claims that are not copied from the prompt or from earlier in the reply, in order."""
    if _ASKS_FOR_INVENTION.search(passage.question):
        return []
    claims = [*_names(passage.prose, is_name), *_numbers(passage.prose)]
    claims.sort(key=lambda claim: claim.start)
    claims = list(_first_mentions(claims, passage))
    answer_word = _answer_word(passage, claims)
    if answer_word:
        claims += _first_mentions([answer_word], passage)
    return sorted(_in_or_repeated_by_answer(claims, passage), key=lambda claim: claim.start)


def _answer_in(part: Part) -> str:
    text = unmarked([part])
    return " " * len(text) if isinstance(part, Reasoning) else text


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: " " * len(match[0]), text)


def _numbers(prose: str) -> Iterator[Claim]:
    for match in NUMBER.pattern.finditer(prose):
        yield Claim(NUMBER, match[0], match.start())


def _names(prose: str, is_name: NameTest) -> Iterator[Claim]:
    """Runs of capitalised words. Where a capital says nothing, the run begins at its first word that is a name."""
    outside_titles = _blanked(_TITLE, prose)
    capitalises_nouns = len(_GERMAN_WORDS.intersection(plain_words(prose))) >= _FEWEST_GERMAN_WORDS
    for match in NAME.pattern.finditer(prose):
        start = match.start()
        is_in_title = outside_titles[start] == " "
        in_mid_sentence = _IN_MID_SENTENCE.search(prose[max(0, start - _LOOK_AROUND) : start])
        if capitalises_nouns and " " not in match[0]:
            continue
        if in_mid_sentence and not is_in_title:
            yield Claim(NAME, match[0], start)
            continue
        if is_interjection(match[0], prose[match.end() : match.end() + _LOOK_AROUND]):
            continue
        for word in re.finditer(r"[^ -]+", match[0]):
            if is_name(word[0]):
                opens_sentence = is_in_title or word.start() == 0
                yield Claim(NAME, match[0][word.start() :], start + word.start(), opens_sentence)
                break


def is_interjection(opening: str, following: str) -> bool:
    """Whether a sentence's capitalised opening is a word such as "Sure" or "However", which is seldom in lower case."""
    return " " not in opening and following.startswith(_AFTER_INTERJECTION)


def _first_mentions(claims: list[Claim], passage: Passage) -> Iterator[Claim]:
    """Of claims in order, those with a word that neither the prompt nor the reply before them has."""
    seen = set(plain_words(passage.given))
    read_up_to = 0
    for claim in claims:
        seen.update(plain_words(passage.prose[read_up_to : claim.start]))
        read_up_to = claim.start
        if claim.start >= passage.prefix_length and not seen.issuperset(plain_words(claim.text)):
            yield claim


def _answer_word(passage: Passage, claims: list[Claim]) -> Claim | None:
    """The last new word of a first sentence that restates the question, unless a name or a number answers there."""
    if not _QUESTION_MARK.search(passage.question):
        return None
    start = len(passage.answer) - len(passage.answer.lstrip())
    sentence_end = _SENTENCE_END.search(passage.answer, start)
    if not sentence_end or any(start <= claim.start < sentence_end.start() for claim in claims):
        return None
    sentence = passage.answer[start : sentence_end.start()]
    new_text = _without_words_of(passage.question, sentence)
    new_words = list(WORD.pattern.finditer(new_text))
    if not new_words or _word_count(new_text) > (1 - _RESTATED_SHARE) * _word_count(sentence):
        return None
    word = new_words[-1]
    first_word = WORD.pattern.search(sentence)
    if first_word and sentence.startswith(_AFTER_INTERJECTION, first_word.end()):  # "Yes," has answered already
        return None
    return Claim(WORD, word[0], start + word.start())


def _one_word_at_a_time(text: str) -> Iterator[re.Match[str]]:
    """The words of a text. Nothing marks where a Chinese word ends, so each character counts as one."""
    return re.finditer(f"[{HAN}]|{WORD.pattern.pattern}", text)


def _word_count(text: str) -> int:
    return len(list(_one_word_at_a_time(text)))


def _without_words_of(question: str, sentence: str) -> str:
    """The sentence, with spaces for the words that the question has."""
    asked = {word[0].casefold() for word in _one_word_at_a_time(question)}
    characters = list(sentence)
    for word in _one_word_at_a_time(sentence):
        if word[0].casefold() in asked:
            characters[word.start() : word.end()] = " " * len(word[0])
    return "".join(characters)


def _in_or_repeated_by_answer(claims: list[Claim], passage: Passage) -> Iterator[Claim]:
    """Reasoning tries things out, so a claim there counts only if the answer takes it up."""
    for claim in claims:
        if passage.answer[claim.start : claim.end] == claim.text:
            yield claim
            continue
        repeat = standing_alone(claim.text).search(passage.answer, claim.end)
        if repeat:
            yield replace(claim, repeated_at=repeat.start())
