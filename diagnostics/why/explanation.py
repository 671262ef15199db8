"""What `why` concludes. The fields are the keys of `why --json`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tokenglass.diagnostics.compare.reference import SAME_BUILD
from tokenglass.diagnostics.why.guesses import Guess

Verdict = Literal["runtime", "model_file", "prompt", "sampling", "model", "healthy", "server", "inconclusive"]
Culprit = Literal["template", "parser", "sampler", "model"]


@dataclass
class Explanation:
    verdict: Verdict = "healthy"
    headline: str = ""  # the verdict in words, such as "computed correctly"
    summary: str = ""
    advice: str = ""
    setting: str | None = None
    flag: str | None = None  # what avoids the fault
    first_token: int | None = None  # counted in the reply, from 0
    first_position: int | None = None  # counted in the context, from 0: it can lie in the prompt
    first_layer: int | None = None
    steps: list[str] = field(default_factory=list)  # what was tried, in order
    kl_by_token: list[float | None] = field(default_factory=list)  # None where the logits were not finite
    kl_limit: float | None = None
    error_by_layer: list[float] = field(default_factory=list)  # the input, then each layer
    evidence: dict[str, Any] = field(default_factory=dict)
    reference: str = SAME_BUILD.name  # what the verdict rests on
    blind_to: str = SAME_BUILD.blind_to  # what that cannot see
    source: str | None = None  # what the file names as its original, if none was given
    culprit: Culprit | None = None  # for a fault in a tool call, in reasoning or in JSON
    reproduce: str = ""  # a command for the shell
    environment: dict[str, Any] = field(default_factory=dict)  # where the verdict was reached
    guesses: list[Guess] = field(default_factory=list)

    def conclude(self, verdict: Verdict, summary: str, advice: str = "", setting: str | None = None) -> bool:
        self.verdict, self.summary, self.advice, self.setting = verdict, summary, advice, setting
        return True
