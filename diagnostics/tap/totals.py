"""The sums over all exchanges that the tap has seen."""

from dataclasses import dataclass

from tokenglass.diagnostics.tap.summary import ExchangeSummary


@dataclass
class Totals:
    """Each figure is over the exchanges that tell it, and None until one does."""

    faults: int = 0  # exchanges with a finding or an error
    prompt_ms: float | None = None
    _prompt_tokens: int = 0
    _cached_tokens: int = 0

    def add(self, exchange: ExchangeSummary) -> None:
        if exchange.has_fault:
            self.faults += 1
        if exchange.prompt_ms is not None:
            self.prompt_ms = (self.prompt_ms or 0) + exchange.prompt_ms
        prompt_tokens = exchange.usage.get("prompt_tokens")
        cached_tokens = exchange.usage.get("cached_tokens")
        if prompt_tokens and cached_tokens is not None:
            self._prompt_tokens += prompt_tokens
            self._cached_tokens += min(cached_tokens, prompt_tokens)

    @property
    def cached_share(self) -> float | None:
        return self._cached_tokens / self._prompt_tokens if self._prompt_tokens else None
