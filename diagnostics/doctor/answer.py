"""A reply as the checks see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenglass.configs import one_line
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.reply.structure import structural_findings
from tokenglass.diagnostics.detectors.short_reply import is_broken
from tokenglass.engine import Message, Reply, Request
from tokenglass.engine.events import ENDED
from tokenglass.engine.text.parser import SplitReply, split

_QUOTED_CHARACTERS = 60
_CHARACTERS_IN_EVIDENCE = 400


@dataclass
class Answer:
    """A reply, with the request that it answers."""

    request: Request
    reply: Reply
    logprob_bytes: bytes = b""  # the reply as a server's logprobs spell it; empty if there are none
    curl: str = ""  # the command that sends a server this request again
    number: int = 0  # the place of that command in its client's `sent`

    @property
    def messages(self) -> list[Message]:
        return self.request.messages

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

    @property
    def content(self) -> str:
        """The reply without its reasoning, and without the white space around it."""
        return self.parts.answer.strip()

    def _without_cut_character(self, text: str) -> str:
        """A character that the token limit cut in two is nobody's fault, so it is left out."""
        return text if self.ended else text.rstrip("\ufffd")

    @property
    def is_blank(self) -> bool:
        return not self.full_text.strip()

    @property
    def has_reasoning(self) -> bool:
        return self.text != self.full_text

    @property
    def ended(self) -> bool:
        """Whether the reply came to its own end, and was not cut off."""
        return self.reply.finish_reason in ENDED

    @cached_property
    def structural_findings(self) -> dict[str, Finding]:
        """The faults in its calls, reasoning and JSON, by kind."""
        reported = self.reply.done.reported if self.reply.done else None
        findings = structural_findings(self.reply.parts, self.request, self.ended, 0, reported)
        return {finding.kind: finding for finding in findings}

    @property
    def finding_kinds(self) -> set[str]:
        """The kinds of fault in its text."""
        return {finding.kind for finding in scan_text(self.full_text)}

    @property
    def broken(self) -> bool:
        """Whether the reply failed, or is a loop or gibberish."""
        return bool(self.reply.error) or is_broken(self.full_text, self.reply.tokens)

    @property
    def is_unusable(self) -> bool:
        """Whether the reply is broken, or blank."""
        return self.broken or self.is_blank

    @property
    def finish_reason(self) -> str | None:
        """As a server spells it, if it gave one."""
        done = self.reply.done
        if not done:
            return None
        return done.reported or done.finish_reason

    def first_token_logprobs(self) -> list[tuple[str, float]]:
        """The text and logprob of each alternative for the first token. Two alternatives may have one text."""
        if not self.reply.tokens:
            return []
        return [(alternative.text, alternative.logprob) for alternative in self.reply.tokens[0].top]

    def evidence(self) -> dict[str, Any]:
        calls = [call.as_openai()["function"] for call in self.reply.calls]
        text = self.reply.text[-_CHARACTERS_IN_EVIDENCE:]
        return {"text": text, "tool_calls": calls, "finish_reason": self.finish_reason}


def commands(*answers: Answer) -> str:
    """The commands that send a server these requests again, in the order in which it got them."""
    in_order = sorted(answers, key=lambda answer: answer.number)
    return "\n".join(answer.curl for answer in in_order)


def quote(text: str) -> str:
    """The start of a text in quotation marks, for a summary."""
    return f'"{one_line(text, _QUOTED_CHARACTERS)}"'
