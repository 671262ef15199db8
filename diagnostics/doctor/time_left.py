"""How long an examination has left, from the time that its checks have taken so far."""

# Rough relative costs of the checks that run a model, from SmolLM3-3B. The others count as nothing.
_COSTS = {"quality.finite": 8, "quality.copy_short": 4, "quality.copy_long": 22, "length.boundaries": 40}
_COSTS |= {"length.chunked": 3, "length.long": 48, "length.sweep": 60, "length.truncation": 20, "original.layers": 72}
_BY_GROUP = {"state": 8, "backend": 6, "sampler": 4, "embedding": 3, "tools": 4, "reasoning": 6, "detokenizer": 1}


def _cost(name: str) -> int:
    return _COSTS.get(name) or _BY_GROUP.get(name.partition(".")[0], 0)


class Pace:
    def __init__(self, names: list[str]) -> None:
        self._names, self._cost, self._seconds = names, 0, 0.0

    def add(self, name: str, seconds: float) -> None:
        self._cost, self._seconds = self._cost + _cost(name), self._seconds + seconds * bool(_cost(name))

    def left(self, name: str) -> str:
        """Words for a progress line, as this check begins. Empty until enough has run to tell."""
        rest = sum(map(_cost, self._names[self._names.index(name) :])) if name in self._names else 0
        seconds = rest * self._seconds / self._cost if self._cost >= 8 else 0
        shown = f"{seconds / 60:.0f} min" if seconds > 100 else f"{round(seconds, -1):.0f} s"
        return f", about {shown} in all to go" * (seconds > 8)
