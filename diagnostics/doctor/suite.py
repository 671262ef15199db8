"""What the runner needs from the checks of one kind of subject."""

from collections.abc import Callable
from typing import Protocol

from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine import Listener


class Suite(Protocol):
    names: list[str]

    def run(self, name: str, listener: Listener) -> Result: ...

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        """The result of an earlier check without which this one cannot run, or the reason that it does not apply."""
        return None

    def verdict(self, name: str, error: Exception) -> Result | None:
        """The failure that an error in a check proves, if any. It raises one that ends the examination."""
