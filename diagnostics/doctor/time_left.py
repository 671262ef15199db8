"""How long an examination has left, estimated from the time that its checks have taken so far."""

from tokenglass.diagnostics.doctor.result import group_of

# Rough relative costs of the checks that run a model, from SmolLM3-3B. The others count as nothing.
_COST_BY_ID = {
    "quality.finite": 8,
    "quality.copy_short": 4,
    "quality.copy_long": 22,
    "length.boundaries": 40,
    "length.chunked": 3,
    "length.long": 48,
    "length.sweep": 60,
    "length.truncation": 20,
    "original.layers": 72,
}
_COST_BY_GROUP = {"state": 8, "backend": 6, "sampler": 4, "embedding": 3, "tools": 4, "reasoning": 6, "detokenizer": 1}

_LEAST_COST_TIMED = 8  # before any estimate is made
_NEGLIGIBLE_SECONDS = 8
_MOST_SHOWN_AS_SECONDS = 100


def _cost(check_id: str) -> int:
    if check_id in _COST_BY_ID:
        return _COST_BY_ID[check_id]
    return _COST_BY_GROUP.get(group_of(check_id), 0)


class TimeLeft:
    """Scales the cost of the checks that remain by the seconds that a unit of cost has taken."""

    def __init__(self, check_ids: list[str]) -> None:
        self._check_ids = check_ids
        self._cost_timed = 0
        self._seconds_taken = 0.0

    def record(self, check_id: str, seconds: float) -> None:
        """Take note of how long a check took."""
        cost = _cost(check_id)
        if cost:
            self._cost_timed += cost
            self._seconds_taken += seconds

    def describe(self, check_id: str) -> str:
        """Words to end a progress line with, as this check begins. Empty until enough has run to tell."""
        if check_id not in self._check_ids or self._cost_timed < _LEAST_COST_TIMED:
            return ""
        remaining = self._check_ids[self._check_ids.index(check_id) :]
        seconds = sum(map(_cost, remaining)) * self._seconds_taken / self._cost_timed
        if seconds <= _NEGLIGIBLE_SECONDS:
            return ""
        if seconds <= _MOST_SHOWN_AS_SECONDS:
            return f", about {round(seconds, ndigits=-1):.0f} s in all to go"
        return f", about {seconds / 60:.0f} min in all to go"
