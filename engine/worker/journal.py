"""The calls that made a cache. Batch shapes change rounding, so only the same calls rebuild it exactly."""

from tokenglass.engine.events import RESTORE, SAVE, Step

_REQUESTS_KEPT_WHOLE = 2


class Journal:
    """Every step of the latest requests and, of older ones, the steps that still bear on the cache.

    `ring` says that the cache is a ring buffer, as a sliding window's is. There, even a call that was undone has moved
    the later cells.
    """

    def __init__(self, *, ring: bool) -> None:
        self.ring = ring
        self._steps: list[Step] = []
        self._request_starts: list[int] = []  # the index of the first step of each of the latest requests

    @property
    def steps(self) -> list[Step]:
        return list(self._steps)

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def replace_steps(self, steps: list[Step]) -> None:
        """Start again from a cache that was loaded, in the state that these steps gave it."""
        self._steps = list(steps)
        self._request_starts = []

    def blank(self, filler: int) -> None:
        """Replace the tokens of every call but a last single one. Their shapes stay, which stale input depends on."""
        blanked = [step._replace(tokens=[filler] * len(step.tokens)) for step in self._steps]
        if self._steps and len(self._steps[-1].tokens) == 1:
            blanked[-1] = self._steps[-1]
        self._steps = blanked

    def begin_request(self) -> list[Step]:
        """Note that a request begins, and return the steps that rebuild the state which it meets."""
        if len(self._request_starts) > _REQUESTS_KEPT_WHOLE:
            del self._request_starts[0]
            self._drop_undone_steps(before=self._request_starts[0])
        self._request_starts.append(len(self._steps))
        return self.steps

    def _drop_undone_steps(self, before: int) -> None:
        """Of the steps before this index, drop those that a later one of them undid."""
        kept: list[Step] = []
        for step in self._steps[:before]:
            while kept and self._undoes(step, kept[-1]):
                kept.pop()
            kept.append(step)
        self._steps[:before] = kept
        dropped = before - len(kept)
        self._request_starts = [start - dropped for start in self._request_starts]

    def _undoes(self, step: Step, earlier: Step) -> bool:
        """Whether `step` leaves no trace of the step before it."""
        if earlier.start < step.start:
            return False
        if earlier.start == step.start:
            if earlier.outputs == SAVE:  # that checkpoint is still there
                return False
            if earlier.outputs == RESTORE and step.tokens:  # the call goes on from the restored state
                return False
        if self.ring:
            return step.outputs == RESTORE or step.start == 0
        return True
