"""Ending a reply's reasoning at --reasoning-budget, by forcing the tokens of its closing marker."""

from tokenglass.engine.markers import THINK, Framing
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.text.parser import Reasoning, parse, unclosed_reasoning


class ReasoningBudget:
    """Counts a reply's tokens of reasoning, and closes the block when there have been `limit` of them.

    `start` is the reply so far, with any marker that the template opened.
    """

    def __init__(self, limit: int, framing: Framing, vocab: Vocab, start: str) -> None:
        self._tokens_left = limit
        self._framing = framing
        self._vocab = vocab
        self._parts = parse(start, framing=framing)
        self._closing_tokens: list[int] = []

    def take(self, text: str) -> None:
        """Count a token, given the text that it released."""
        if unclosed_reasoning(self._parts):
            self._tokens_left -= 1
        self._parts = parse(text, self._parts, framing=self._framing)

    def next_forced_token(self) -> int | None:
        """The token that must come next, if any. Each is given once."""
        if self._tokens_left <= 0 and not self._closing_tokens:
            reasoning = unclosed_reasoning(self._parts)
            if reasoning:
                self._closing_tokens = self._vocab.continuation(self._closing_text(reasoning))
        if not self._closing_tokens:
            return None
        return self._closing_tokens.pop(0)

    def _closing_text(self, reasoning: Reasoning) -> str:
        """What ends this block and begins the answer. The model may already have written the start of the marker."""
        _, end_marker = reasoning.markers or THINK
        written = max(length for length in range(len(end_marker)) if reasoning.text.endswith(end_marker[:length]))
        _, end_of_think = THINK
        if end_marker == end_of_think and not written and not self._framing.lead:
            return f"\n{end_marker}\n\n"
        if self._framing.calling:  # the lead of an answer would rule out a tool call
            return end_marker[written:]
        return end_marker[written:] + self._framing.lead
