"""The figures of a conversation's replies, one after another."""

from typing import NamedTuple

from tokenglass.engine.conversations.entry import Entry


class TurnFigures(NamedTuple):
    ttft_ms: float | None
    tokens_per_second: float | None
    cache_used: int | None
    cache_reused: int | None


def turn_figures(path: list[Entry]) -> list[TurnFigures]:
    """The figures of each reply on a path that has ended."""
    figures = []
    for entry in path:
        details = entry.details
        if entry.role == "assistant" and details.get("finish_reason") and not entry.blank:
            used = details.get("kv", {}).get("used")
            reused = details.get("usage", {}).get("cached_tokens")
            figures.append(TurnFigures(details.get("ttft_ms"), details.get("tokens_per_second"), used, reused))
    return figures
