"""A server's reply as the checks see it, and how to tell a real difference between two replies from rounding."""

from dataclasses import dataclass
from typing import Literal

from tokenglass.configs import one_line
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.short_reply import is_broken
from tokenglass.engine import Message, Reply
from tokenglass.engine.events import ENDED, Token
from tokenglass.engine.text.parser import SplitReply, split
from tokenglass.engine.text.prefix import common_prefix_length

_NEAR_TIE = 0.5  # nats: a prompt cache changes batch shapes, and so can swap two tokens that are this close
_QUOTED_CHARACTERS = 60

# Why two greedy replies to one prompt part. The values appear in the checks' evidence.
Difference = Literal[
    "none",  # they do not
    "tie",  # at two tokens that are almost equally likely
    "sampled",  # the server did not take the likeliest token
    "real",  # the model's distribution was another
    "unknown",  # there are no logprobs to tell by
]


@dataclass
class Answer:
    """A reply, with the messages that it answers."""

    messages: list[Message]
    reply: Reply
    logprob_bytes: bytes  # the reply as its logprobs spell it; empty if there are none

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        return self.messages[-1].content

    @property
    def parts(self) -> SplitReply:
        return split(self.reply.parts)

    @property
    def full_text(self) -> str:
        """The reply with its reasoning."""
        return self._without_cut_character(self.reply.text)

    @property
    def text(self) -> str:
        """The reply without its reasoning."""
        return self._without_cut_character(self.parts.answer)

    def _without_cut_character(self, text: str) -> str:
        """A character that the token limit cut in two is nobody's fault, so it is left out."""
        return text if self.stopped else text.rstrip("\ufffd")

    @property
    def is_blank(self) -> bool:
        return not self.full_text.strip()

    @property
    def has_reasoning(self) -> bool:
        return self.text != self.full_text

    @property
    def stopped(self) -> bool:
        """Whether the reply came to its own end, and was not cut off."""
        return self.reply.finish_reason in ENDED

    @property
    def finding_kinds(self) -> set[str]:
        return {finding.kind for finding in scan_text(self.full_text)}

    @property
    def broken(self) -> bool:
        """Whether the reply failed, or is a loop or gibberish."""
        return bool(self.reply.error) or is_broken(self.full_text, self.reply.tokens)

    @property
    def is_unusable(self) -> bool:
        """Whether the reply is broken, or blank."""
        return self.broken or self.is_blank


def quote(text: str) -> str:
    """The start of a text in quotation marks, for a summary."""
    return f'"{one_line(text, _QUOTED_CHARACTERS)}"'


def difference(first: Answer, second: Answer) -> Difference:
    """Why two greedy replies to one prompt part, according to the logprobs of each at the place where they do."""
    if first.full_text.strip() == second.full_text.strip():
        return "none"
    offset = common_prefix_length(first.full_text, second.full_text)
    reasons = {_difference_by_logprobs(first, second, offset), _difference_by_logprobs(second, first, offset)}
    if "tie" in reasons:
        return "tie"
    if "sampled" in reasons:
        return "sampled"
    if "real" in reasons:
        return "real"
    return "unknown"


def _difference_by_logprobs(answer: Answer, other: Answer, offset: int) -> Difference:
    """Why a reply parts from another at this character, according to its own logprobs alone."""
    token, token_start = _token_at(answer, offset)
    if token is None or token.logprob is None or len(token.top) < 2:
        return "unknown"

    rivals = [rival for rival in token.top if rival.text != token.text and rival.logprob != token.logprob]
    other_continuation = other.full_text[token_start:]
    # Servers spell end tokens and lone bytes in their own ways. If the other reply took one, it may be any rival.
    if other_continuation and other_continuation[:2].isascii():
        rivals = [rival for rival in rivals if rival.text and other_continuation.startswith(rival.text)]
    if any(abs(rival.logprob - token.logprob) < _NEAR_TIE for rival in rivals):
        return "tie"

    best_logprob = max(alternative.logprob for alternative in token.top)
    return "sampled" if best_logprob - token.logprob > _NEAR_TIE else "real"


def _token_at(answer: Answer, offset: int) -> tuple[Token | None, int]:
    """The token that holds a character of the reply, if any does, and the offset at which that token begins."""
    start = 0
    for token in answer.reply.tokens:
        end = start + len(token.text)
        if end > offset:
            return token, start
        start = end
    return None, start
