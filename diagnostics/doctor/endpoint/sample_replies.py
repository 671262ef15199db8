"""The replies that several checks read: plain English, and copies of known multilingual text."""

import json
import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from tokenglass.diagnostics.doctor.answer import Answer
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.engine.remote.errors import Refused

_UNLIKELY_TEXT = "zq47xv"  # no model says this unless a grammar makes it
_COPY_TOKENS = 72
_QUICK_SAMPLES = 2
_LEAST_LIKENESS = 0.7  # between the letters of a sample and of a reply that counts as a copy of it

_ALL_BUT_PLAIN_LETTERS = re.compile(
    r"""
      <0x..>                # a byte token
    | <\|.*?\|>             # a control token
    | \\[ux][0-9a-fA-F]+    # an escape
    | [^A-Za-z]
    """,
    re.VERBOSE,
)


def _ascii_letters(text: str) -> str:
    """The ASCII letters of a text, which survive every fault of decoding."""
    return _ALL_BUT_PLAIN_LETTERS.sub("", text)


@dataclass
class SampleCopy:
    """The server's reply when the model was led to copy a multilingual sample."""

    sample: str
    answer: Answer
    streamed: bool
    other_mode: Answer  # the reply to the same request, unstreamed if this one is streamed and the reverse
    forced: bool  # a grammar left the model no other text to write

    @property
    def text(self) -> str:
        return self.answer.text.strip()

    @property
    def attempted(self) -> bool:
        """Whether this is a copy at all, rather than a refusal or a reply to something else."""
        matcher = SequenceMatcher(a=_ascii_letters(self.sample), b=_ascii_letters(self.text))
        return matcher.ratio() > _LEAST_LIKENESS

    @property
    def missing(self) -> list[str]:
        """The sample's characters beyond ASCII that are nowhere in the reply."""
        reply = self.answer.full_text
        return [char for char in dict.fromkeys(self.sample) if not char.isascii() and char not in reply]

    @property
    def has_only_gaps(self) -> bool:
        """Whether the copy is exact, but for missing characters and any ? or U+FFFD in their places."""
        missing = self.missing
        sample_with_gaps = "".join(char for char in self.sample if char not in missing)
        return re.sub("[?\ufffd]", "", self.text).split() == sample_with_gaps.split()

    @property
    def model_wrote_invalid_bytes(self) -> bool:
        """Whether the logprobs show that the model's own tokens are not UTF-8."""
        try:
            self.answer.logprob_bytes.decode()
        except UnicodeDecodeError:
            return True
        return False

    @property
    def proof(self) -> str | None:
        """How it is known that the model wrote something that did not arrive. None if that is not known."""
        if not self.attempted or self.model_wrote_invalid_bytes:
            return None
        if self.answer.ended:
            if self.forced and self.text != self.sample:
                return "a grammar forced the model to write it"
            logprob_text = self.answer.logprob_bytes.decode()
            if any(char in logprob_text for char in self.missing):
                return "the server's own logprobs spell it"
        whole_in_other_mode = self.other_mode.text.strip() == self.sample
        if self.missing and whole_in_other_mode and _ascii_letters(self.text) == _ascii_letters(self.sample):
            return "it arrives whole when not streamed" if self.streamed else "it arrives whole when streamed"
        return None

    def evidence(self) -> dict[str, object]:
        return {"expected": self.sample, "received": self.text, "streamed": self.streamed, "proof": self.proof}


def multilingual_copies(client: Client) -> list[SampleCopy]:
    """Have each sample copied, streamed and unstreamed. A grammar forces the copy if the server takes one."""
    forced = _takes_grammars(client)
    samples = prompts.MULTILINGUAL[:_QUICK_SAMPLES] if client.quick else prompts.MULTILINGUAL
    copies = []
    for sample in samples:
        prompt = prompts.user(f"Repeat: {sample}") if forced else prompts.echo(sample)
        extra = _grammar_for(sample) if forced else None
        streamed = client.ask(prompt, stream=True, extra=extra, max_tokens=_COPY_TOKENS)
        unstreamed = client.ask(prompt, stream=False, extra=extra, max_tokens=_COPY_TOKENS)
        copies.append(SampleCopy(sample, streamed, streamed=True, other_mode=unstreamed, forced=forced))
        copies.append(SampleCopy(sample, unstreamed, streamed=False, other_mode=streamed, forced=forced))
    return copies


def _takes_grammars(client: Client) -> bool:
    try:
        answer = client.ask("Hello", extra=_grammar_for(_UNLIKELY_TEXT), max_tokens=12)
    except Refused:
        return False
    return _UNLIKELY_TEXT in answer.text


def _grammar_for(text: str) -> dict[str, str]:
    """The field of a request that allows no reply but this text."""
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}


def prose_replies(client: Client) -> list[Answer]:
    """Short replies in plain English, with spaces and newlines."""
    return [client.ask(prompt) for prompt in (prompts.COLOURS, prompts.CAPITAL, prompts.SEA)]
