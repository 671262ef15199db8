"""What a check reports, and what the runner needs from a set of checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from tokenglass.configs import InputError
from tokenglass.diagnostics.compare.reference import OWN_REPLIES, SAME_FILE, Basis
from tokenglass.engine import Listener

Check = TypeVar("Check", bound=Callable[[Any], "Result"])
FILE_GROUPS = ("file", "weights", "tokenizer", "detokenizer", "template", "quality")
GROUPS = (
    *FILE_GROUPS,
    "length",
    "state",
    "backend",
    "sampler",
    "embedding",
    "original",
    "tools",
    "reasoning",
    "vision",
)


@dataclass
class Result:
    status: Literal["pass", "warn", "fail", "skip"]
    summary: str  # one sentence; for a skip, the reason
    evidence: dict[str, Any] = field(default_factory=dict)  # JSON values: what was measured
    advice: str = ""
    id: str = ""  # group.name; the runner fills this in, and the time
    seconds: float = 0.0
    reference: str | None = None  # what the verdict rests on; a skip has none
    blind_to: str | None = None  # what that cannot see

    @property
    def broken(self) -> bool:
        """It could not finish, which proves nothing about its subject."""
        return self.status == "skip" and "error" in self.evidence


class Inconclusive(InputError):
    """The check is skipped, for this reason."""


def group(name: str, *checks: Check) -> dict[str, Check]:
    return {f"{name}.{check.__name__}": check for check in checks}


def selected(ids: Iterable[str], only: Sequence[str]) -> list[str]:
    """The checks that --only names, by group or by id."""
    ids = list(ids)
    chosen = [each for each in ids if not only or each in only or each.split(".")[0] in only]
    if unknown := [name for name in only if name not in ids and (name not in GROUPS or not chosen)]:
        groups = ", ".join(dict.fromkeys(each.split(".")[0] for each in ids))
        raise InputError(f"there is no check or group {unknown[0]!r} here; the groups are {groups}")
    return chosen


class Suite(Protocol):
    names: list[str]

    def run(self, name: str, listener: Listener) -> Result: ...

    def basis(self, name: str) -> Basis:
        return SAME_FILE if name == "backend.reference" else OWN_REPLIES

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        """The result of an earlier check without which this one cannot run, or the reason that it does not apply."""
        return None

    def verdict(self, name: str, error: Exception) -> Result | None:
        """The failure that an error in a check proves, if any. It raises one that ends the examination."""
