"""What the tap tells its listener about one exchange."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ExchangeSummary:
    """One line of `tap`. The fields but the last are the keys of `tap --json`, and None means not known."""

    time: str
    path: str
    status: int | None
    model: str | None = None
    trace: str | None = None
    prompt: str = ""  # the start of the last message
    finish_reason: str | None = None  # the server's, in the words of OpenAI's chat API
    ttft_ms: float | None = None
    tokens_per_second: float | None = None
    usage: dict[str, int | None] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)
    cache_miss: str | None = None
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    number: int = 0  # counts the exchanges from 1, in the order in which they began
    conversation: int | None = None  # counts from 1
    reply: str = ""  # the start of the answer
    calls: list[str] = field(default_factory=list)  # the name of each tool that the reply calls
    total_ms: float | None = None
    prompt_ms: float | None = None  # the wait for the prompt
    context: int | None = None  # the server's, in tokens
    miss_tokens: int | None = None  # what the cache miss cost
    miss_ms: float | None = None
    searchable: str = field(default="", repr=False)  # the last message, the reply and its calls

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "searchable"}

    @property
    def has_fault(self) -> bool:
        return bool(self.findings or self.error)

    @property
    def outcome(self) -> str:
        """The kinds of its findings, or else a word or two for how it ended."""
        if self.findings:
            kinds = dict.fromkeys(finding["kind"] for finding in self.findings)
            return " ".join(kinds)
        if self.error:
            return "error"
        return self.finish_reason or ("no reason" if self.trace else "unrecorded")

    @property
    def context_share(self) -> float | None:
        """How much of the context the prompt and the reply fill."""
        prompt_tokens = self.usage.get("prompt_tokens")
        if not self.context or prompt_tokens is None:
            return None
        return (prompt_tokens + (self.usage.get("completion_tokens") or 0)) / self.context
