"""How sure the model was of a claim: its tokens' probabilities, against only those that would state another fact."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from tokenglass.diagnostics.why.guesses.claims import Claim, NameTest, Passage, find_claims, is_interjection
from tokenglass.diagnostics.why.guesses.guess import Guess, Rival
from tokenglass.diagnostics.why.guesses.kinds import NAME, NUMBER, WORD, plain_words
from tokenglass.diagnostics.why.guesses.scores import ScoredToken, covering
from tokenglass.engine.events import Alternative

MOST_GUESSES = 5
MOST_RIVALS = 3
SURE_SHARE = 0.6  # a claim with this share of the probability that it and its rivals have is no guess
_SHORTEST_RIVAL_WORD = 3  # letters; shorter words are grammar
_OPENING = re.compile(r"[^\w\n]*")  # the spaces, quotes and emphasis before a claim
_CUT_CHARACTER = re.compile(r"\\x[0-9a-f]{2}|\ufffd")  # how the text of a token shows a part of a character


class Stated(NamedTuple):
    """What a continuation puts in a claim's place."""

    text: str  # empty if it begins with nothing of the claim's kind
    may_grow: bool  # further tokens may add to it


@dataclass
class Branch:
    """Another token at one of a claim's tokens, with which the reply would state another fact."""

    index: int  # among the claim's tokens
    alternative: Alternative
    rival: Rival  # as far as it is known


class Doubt:
    """A claim, with its tokens and the branches that compete with them, the likeliest first."""

    def __init__(self, passage: Passage, claim: Claim, tokens: list[ScoredToken], is_name: NameTest) -> None:
        self.claim = claim
        self.tokens = tokens
        self._passage = passage
        self._is_name = is_name
        self._logprobs = [token.logprob for token in tokens if token.logprob is not None]
        self._support = [math.exp(logprob) for logprob in self._logprobs]  # at each token, for any spelling of it
        self._dropped: list[Branch] = []
        self.branches: list[Branch] = []
        for index, token in enumerate(tokens):
            for alternative in token.others:
                self._weigh(index, alternative)
        self.branches.sort(key=lambda branch: -branch.rival.probability)

    def _weigh(self, index: int, alternative: Alternative) -> None:
        """Count an alternative for the claim, against it, or not at all."""
        text = self.rival_start(index, alternative.text)
        if text:
            probability = math.exp(sum(self._logprobs[:index]) + alternative.logprob)
            self.branches.append(Branch(index, alternative, Rival(text, probability, whole=False)))
        elif self.is_same_fact(self._read_with(index, alternative.text).text):
            self._support[index] += math.exp(alternative.logprob)

    def read(self, continuation: str) -> Stated:
        """Read a text that begins where the claim's first token does."""
        lead = self._passage.text[self.tokens[0].start : self.claim.start]
        continuation = continuation.removeprefix(lead)
        opening = _OPENING.match(continuation)
        body = continuation[opening.end() :] if opening else continuation
        match = self.claim.kind.pattern.match(body)
        if not match:
            return Stated("", may_grow=not body)
        following = body[match.end() :]
        if self.claim.opens_sentence and is_interjection(match[0], following):
            return Stated("", may_grow=False)
        return Stated(match[0], may_grow=bool(self.claim.kind.joiner.fullmatch(following)))

    def _read_with(self, index: int, token_text: str) -> Stated:
        before = self._passage.text[self.tokens[0].start : self.tokens[index].start]
        whole_characters = _CUT_CHARACTER.split(token_text)[0]
        return self.read(before + whole_characters)

    def rival_start(self, index: int, token_text: str) -> str | None:
        """The start of the other fact that this text would state in place of the claim's token `index`, if any."""
        stated = self._read_with(index, token_text)
        if not self.is_other_fact(stated.text):
            return None
        is_start_of_claim = any(word.startswith(stated.text) for word in (self.claim.text, *self.claim.text.split()))
        return None if stated.may_grow and is_start_of_claim else stated.text

    def is_same_fact(self, text: str) -> bool:
        return bool(text) and self.claim.kind.same(self.claim.text, text)

    def is_other_fact(self, text: str) -> bool:
        """Whether a text of the claim's kind is neither the claim in another spelling, nor a choice of wording."""
        claim = self.claim
        if not text or self.is_same_fact(text):
            return False
        if claim.kind is WORD and text.isascii() and len(text) < _SHORTEST_RIVAL_WORD:
            return False
        if claim.kind is NAME and claim.opens_sentence and not self._is_name(text.split()[0]):
            return False
        if claim.kind is NUMBER and len(text) < len(claim.text):  # first digits, which any text may hold by chance
            return True
        only_reorders = self._passage.mentioned.issuperset(plain_words(text))
        return not only_reorders

    def drop(self, branch: Branch, finished_text: str) -> None:
        """Stop counting a branch against the claim, because once finished it states no other fact."""
        if self.is_same_fact(finished_text):
            self._support[branch.index] += math.exp(branch.alternative.logprob)
        self.branches.remove(branch)
        self._dropped.append(branch)

    def has_dropped(self, index: int, token: int) -> bool:
        return any(branch.index == index and branch.alternative.id == token for branch in self._dropped)

    @property
    def share(self) -> float:
        """The chance of the claim, were the model to choose only between it and its rivals."""
        share = 1.0
        for index, support in enumerate(self._support):
            against = sum(math.exp(branch.alternative.logprob) for branch in self.branches if branch.index == index)
            if against:
                share *= support / (support + against)
        return share

    @property
    def is_guess(self) -> bool:
        return self.share < SURE_SHARE

    def guess(self) -> Guess:
        claim = self.claim
        rivals: dict[str, Rival] = {}
        for branch in sorted(self.branches, key=lambda branch: (not branch.rival.whole, -branch.rival.probability)):
            rivals.setdefault(branch.rival.text, branch.rival)
        return Guess(
            text=claim.text,
            start=claim.start,
            end=claim.end,
            probability=math.exp(sum(self._logprobs)),
            rivals=sorted(list(rivals.values())[:MOST_RIVALS], key=lambda rival: -rival.probability),
            first_choice=all(branch.alternative.logprob <= self._logprobs[branch.index] for branch in self.branches),
            repeated_at=claim.repeated_at,
        )


def is_scored(claim: Claim, tokens: list[ScoredToken]) -> bool:
    own_tokens = covering(tokens, claim.start, claim.end)
    return bool(own_tokens) and all(token.logprob is not None for token in own_tokens)


def find_doubts(passage: Passage, tokens: list[ScoredToken], is_name: NameTest) -> list[Doubt]:
    """The claims that the model was least sure of, in the reply's order."""
    doubts = []
    for claim in find_claims(passage, is_name):
        if is_scored(claim, tokens):
            doubts.append(Doubt(passage, claim, covering(tokens, claim.start, claim.end), is_name))
    most_doubtful = sorted((doubt for doubt in doubts if doubt.is_guess), key=lambda doubt: doubt.share)
    return sorted(most_doubtful[:MOST_GUESSES], key=lambda doubt: doubt.claim.start)
