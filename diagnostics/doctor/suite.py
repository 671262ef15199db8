"""What the runner needs from a local model or a server."""

from collections.abc import Callable
from typing import Protocol

from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.table import Check, Need
from tokenglass.engine import Listener

ResultOf = Callable[[str], Result]  # gives the result of the check with an id, and runs it if need be
Obstacle = Result | str  # the result of a needed check that did not succeed, or why a check does not apply


class Suite(Protocol):
    """Runs the checks of one target."""

    def run(self, check: Check, listener: Listener) -> Result:
        """Run one check, and tell the listener of its progress."""

    def obstacle(self, need: Need, result_of: ResultOf) -> Obstacle | None:
        """What keeps a need from being met. None if it is met."""

    def verdict(self, check: Check, error: Exception) -> Result | None:
        """The failure that an error in a check proves, if any. An error that ends the examination is raised again."""


def obstacle_in(needed: Result) -> Obstacle | None:
    """The obstacle that the result of a needed check is, unless that passed or only warned."""
    if needed.status == "fail" or needed.could_not_finish:
        return needed
    if needed.status == "skip":
        return needed.summary
    return None
