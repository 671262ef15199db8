"""Having the server write known multilingual text, streamed and unstreamed."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.answers import Answer
from tokenglass.diagnostics.doctor.endpoint.probe import Probe
from tokenglass.engine.remote.errors import Refused

_CONTROL = "zq47xv"  # no model says this unless a grammar makes it


def skeleton(text: str) -> str:
    """The ASCII letters, which survive every fault of decoding."""
    return re.sub(r"<0x..>|<\|.*?\|>|\\[ux][0-9a-fA-F]+|[^A-Za-z]", "", text)


@dataclass
class Copy:
    sample: str
    answer: Answer
    twin: Answer  # the same request in the other mode
    streamed: bool
    forced: bool  # a grammar left the model no other text to write

    @property
    def text(self) -> str:
        return self.answer.text.strip()

    @property
    def attempted(self) -> bool:
        """Whether this is a copy at all, rather than a refusal or a reply to something else."""
        return SequenceMatcher(None, skeleton(self.sample), skeleton(self.text)).ratio() > 0.7

    @property
    def missing(self) -> list[str]:
        return [char for char in dict.fromkeys(self.sample) if not char.isascii() and char not in self.answer.whole]

    @property
    def proof(self) -> str | None:
        """How it is known that the model wrote something that did not arrive."""
        spelt, twin = self.answer.spelt.decode(errors="ignore"), self.twin.text
        if not self.attempted or self.model_wrote_invalid_bytes:
            return None
        if self.forced and self.answer.stopped and self.text != self.sample:
            return "a grammar forced the model to write it"
        if any(char in spelt for char in self.missing) and self.answer.stopped:
            return "the server's own logprobs spell it"
        if self.missing and twin.strip() == self.sample and skeleton(twin) == skeleton(self.text):
            return f"it arrives whole when {'not ' * self.streamed}streamed"
        return None

    @property
    def model_wrote_invalid_bytes(self) -> bool:
        spelt = self.answer.spelt
        return spelt.decode(errors="ignore").encode() != spelt

    def evidence(self) -> dict[str, object]:
        return {"expected": self.sample, "received": self.text, "streamed": self.streamed, "proof": self.proof}


def gather(probe: Probe) -> list[Copy]:
    forced = False
    with suppress(Refused):
        forced = _CONTROL in probe.ask("Hello", extra=_grammar(_CONTROL), max_tokens=12).text
    copies = []
    for sample in prompts.SAMPLES[: 2 if probe.quick else None]:
        prompt = prompts.user(f"Repeat: {sample}") if forced else prompts.echo(sample)
        extra = _grammar(sample) if forced else None
        streamed, whole = (probe.ask(prompt, stream=stream, extra=extra, max_tokens=72) for stream in (True, False))
        copies += [Copy(sample, streamed, whole, True, forced), Copy(sample, whole, streamed, False, forced)]
    return copies


def _grammar(text: str) -> dict[str, str]:
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}


def prose(probe: Probe) -> list[Answer]:
    """Plain English, with spaces and newlines."""
    return [probe.ask(prompt) for prompt in (prompts.COLOURS, prompts.CAPITAL, prompts.SEA)]
