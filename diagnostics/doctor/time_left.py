"""How long an examination has left, estimated from the time that its checks have taken so far."""

from tokenglass.diagnostics.doctor.table import Check

_LEAST_COST_TIMED = 8  # before any estimate is made
_NEGLIGIBLE_SECONDS = 8
_MOST_SHOWN_AS_SECONDS = 100


class TimeLeft:
    """Scales the cost of the checks that remain by the seconds that a unit of cost has taken."""

    def __init__(self, checks: list[Check]) -> None:
        self._checks = checks
        self._cost_timed = 0
        self._seconds_taken = 0.0

    def record(self, check: Check, seconds: float) -> None:
        """Take note of how long a check took."""
        if check.cost:
            self._cost_timed += check.cost
            self._seconds_taken += seconds

    def describe(self, check: Check) -> str:
        """Words to end a progress line with, as this check begins. Empty until enough has run to tell."""
        if check not in self._checks or self._cost_timed < _LEAST_COST_TIMED:
            return ""
        remaining = self._checks[self._checks.index(check) :]
        seconds = sum(later.cost for later in remaining) * self._seconds_taken / self._cost_timed
        if seconds <= _NEGLIGIBLE_SECONDS:
            return ""
        if seconds <= _MOST_SHOWN_AS_SECONDS:
            return f", about {round(seconds, ndigits=-1):.0f} s in all to go"
        return f", about {seconds / 60:.0f} min in all to go"
