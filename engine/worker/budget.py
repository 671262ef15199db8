"""Ending a reply's reasoning at --reasoning-budget, by putting its closing marker in the model's mouth."""

from tokenglass.engine.markers import PLAIN, THINK, Framing
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.text.parser import Reasoning, parse


class Budget:
    """`start` is the reply so far, with any marker that the template opened. A negative `most` is no limit."""

    def __init__(self, most: int, framing: Framing = PLAIN, vocab: Vocab | None = None, start: str = "") -> None:
        self._left, self._framing, self._vocab = most, framing, vocab if most >= 0 else None
        self._parts, self._closing = parse(start, framing=framing), list[int]()

    def _open(self) -> Reasoning | None:
        return next((part for part in self._parts[-1:] if isinstance(part, Reasoning) and not part.closed), None)

    def take(self, text: str) -> None:
        """Count a token."""
        if self._vocab:
            self._left -= bool(self._open())
            self._parts = parse(text, self._parts, framing=self._framing)

    def forced(self) -> int | None:
        """The token that must come next, if any."""
        if self._vocab and not self._closing and self._left <= 0 and (thought := self._open()):
            end = (thought.markers or THINK)[1]
            begun = max(count for count in range(len(end)) if thought.text.endswith(end[:count]))
            lead = "" if self._framing.calling else self._framing.lead  # which would rule out a call
            text = f"\n{end}\n\n" if end == THINK[1] and not begun and not self._framing.lead else end[begun:] + lead
            self._closing = self._vocab.continuation(text)
        return self._closing.pop(0) if self._closing else None
