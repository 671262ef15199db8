"""One reply as the checks see it, and telling a real difference between two from rounding."""

from dataclasses import dataclass
from typing import Literal

from tokenglass.configs import one_line
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.short_reply import is_broken
from tokenglass.engine import Message, Reply
from tokenglass.engine.events import ENDED, Token
from tokenglass.engine.text.parser import Parts, split
from tokenglass.engine.text.prefix import shared

TIE = 0.5  # nats: a prompt cache changes batch shapes, and so can swap two tokens that are this close

Difference = Literal["none", "tie", "sampled", "real", "unknown"]


@dataclass
class Answer:
    messages: list[Message]
    reply: Reply
    spelt: bytes  # the reply according to its logprobs; empty if there are none

    @property
    def whole(self) -> str:
        """With its reasoning. A character that the token limit cut in two is nobody's fault, and is left out."""
        return self.reply.text if self.stopped else self.reply.text.rstrip("\ufffd")

    @property
    def parts(self) -> Parts:
        return split(self.reply.parts)

    @property
    def text(self) -> str:
        return self.parts.answer if self.stopped else self.parts.answer.rstrip("\ufffd")

    @property
    def reasoned(self) -> bool:
        return self.text != self.whole

    @property
    def stopped(self) -> bool:
        return self.reply.finish_reason in ENDED

    @property
    def kinds(self) -> set[str]:
        return {finding.kind for finding in scan_text(self.whole)}

    @property
    def broken(self) -> bool:
        """Whether the reply failed, or is a loop or gibberish."""
        return bool(self.reply.error) or is_broken(self.whole, self.reply.tokens)


def quote(text: str) -> str:
    return f'"{one_line(text, 60)}"'


def difference(first: Answer, second: Answer) -> Difference:
    """Why two greedy replies to one prompt part, according to the logprobs where they do."""
    if first.whole.strip() == second.whole.strip():
        return "none"
    at = shared(first.whole, second.whole)
    found: Difference = "unknown"
    for own, other in ((first, second), (second, first)):
        token, start = _token_at(own, at)
        if token is None or token.logprob is None or len(token.top) < 2:
            continue
        rest = other.whole[start:]
        rivals = [a for a in token.top if a.text != token.text and a.logprob != token.logprob]
        nameless = not rest[:2].isascii() or not rest  # servers spell end tokens and lone bytes in their own ways
        taken = [a for a in rivals if nameless or (a.text and rest.startswith(a.text))]
        if any(abs(a.logprob - token.logprob) < TIE for a in taken):
            return "tie"
        if max(a.logprob for a in token.top) - token.logprob > TIE:
            found = "sampled"
        elif found == "unknown":
            found = "real"
    return found


def _token_at(answer: Answer, at: int) -> tuple[Token | None, int]:
    start = 0
    for token in answer.reply.tokens:
        if start + len(token.text) > at:
            return token, start
        start += len(token.text)
    return None, start
