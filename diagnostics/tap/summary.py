"""What the tap tells its listener about one finished exchange."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ExchangeSummary:
    """One line of `tap`. The fields are the keys of `tap --json`, and None means not known."""

    time: str
    path: str
    status: int | None
    model: str | None = None
    trace: str | None = None
    prompt: str = ""  # the start of the last message
    finish_reason: str | None = None
    ttft_ms: float | None = None
    tokens_per_second: float | None = None
    usage: dict[str, int | None] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)
    cache_miss: str | None = None
    notices: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def outcome(self) -> str:
        """The kinds of its findings, or else one word for how it ended."""
        if self.findings:
            kinds = dict.fromkeys(finding["kind"] for finding in self.findings)
            return " ".join(kinds)
        if self.error:
            return "error"
        return self.finish_reason or "unrecorded"
