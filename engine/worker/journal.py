"""The calls that made a cache. Batch shapes change rounding, so only the same calls rebuild it exactly."""

from tokenglass.engine.events import RESTORE, SAVE, Step

_REQUESTS_KEPT = 2


class Journal:
    """In a `ring`, which is how a sliding window is stored, even a call that was undone has moved the later cells."""

    def __init__(self, ring: bool) -> None:
        self.ring, self._steps = ring, list[Step]()
        self._starts: list[int] = []  # where the latest requests begin

    @property
    def steps(self) -> list[Step]:
        return list(self._steps)

    def become(self, steps: list[Step]) -> None:
        """The cache was loaded, in the state that these calls gave it."""
        self._steps, self._starts = list(steps), []

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def blank(self, filler: int) -> None:
        """Replace the tokens of every call but a last single one. Their shapes stay, which stale input depends on."""
        last = self._steps[-1] if self._steps else None
        self._steps = [step._replace(tokens=[filler] * len(step.tokens)) for step in self._steps]
        if last and len(last.tokens) == 1:
            self._steps[-1] = last

    def begin_request(self) -> list[Step]:
        """The calls so far. Of older requests, only those that still bear on the cache are kept."""
        if len(self._starts) > _REQUESTS_KEPT:
            del self._starts[0]
            old, kept = self._starts[0], list[Step]()
            for step in self._steps[:old]:
                while kept and self._undoes(step, kept[-1]):
                    kept.pop()
                kept.append(step)
            self._steps[:old] = kept
            self._starts = [start - old + len(kept) for start in self._starts]
        self._starts.append(len(self._steps))
        return list(self._steps)

    def _undoes(self, step: Step, earlier: Step) -> bool:
        if earlier.start == step.start and (earlier.outputs == SAVE or (earlier.outputs == RESTORE and step.tokens)):
            return False
        return earlier.start >= step.start and (not self.ring or step.outputs == RESTORE or not step.start)
