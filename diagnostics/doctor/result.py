"""What a check reports, how checks are named and chosen, and what the runner needs from a set of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from tokenglass.configs import InputError
from tokenglass.diagnostics.compare.reference import Basis
from tokenglass.engine import Listener

_Check = TypeVar("_Check", bound=Callable[[Any], "Result"])

# The groups that judge the model file, whatever the settings that it runs with.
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
    """The outcome of one check. A check gives the first four fields, and the runner fills in the rest."""

    status: Literal["pass", "warn", "fail", "skip"]
    summary: str  # one sentence; for a skip, the reason
    evidence: dict[str, Any] = field(default_factory=dict)  # what was measured, as JSON values
    advice: str = ""
    id: str = ""  # group.name
    seconds: float = 0.0
    reference: str | None = None  # what the verdict rests on; a skip has none
    blind_to: str | None = None  # what that reference cannot see

    @property
    def could_not_finish(self) -> bool:
        """Whether the check could not finish, which proves nothing about its subject."""
        return self.status == "skip" and "error" in self.evidence


class Inconclusive(InputError):
    """Raised by a check that can reach no verdict. It is skipped, with the message as the reason."""


def group(name: str, *checks: _Check) -> dict[str, _Check]:
    """The checks by id. An id is the group's name and the function's, so renaming a check changes what users see."""
    return {f"{name}.{check.__name__}": check for check in checks}


def group_of(check_id: str) -> str:
    name, _, _ = check_id.partition(".")
    return name


def selected(ids: Iterable[str], only: Sequence[str]) -> list[str]:
    """The ids that --only names, by id or by group; all of them if it names none.

    An unknown name is an error. So is a group that has no checks here, but only if nothing else is chosen.
    """
    ids = list(ids)
    if not only:
        return ids
    chosen = [check_id for check_id in ids if check_id in only or group_of(check_id) in only]
    for name in only:
        if name in ids or (name in GROUPS and chosen):
            continue
        groups = ", ".join(dict.fromkeys(map(group_of, ids)))
        raise InputError(f"there is no check or group {name!r} here; the groups are {groups}")
    return chosen


class Suite(Protocol):
    """The checks of one subject, a local model or a server, as the runner sees them."""

    names: list[str]  # their ids, in the order in which they run

    def run(self, name: str, listener: Listener) -> Result:
        """Run one check, and tell the listener of its progress."""

    def basis(self, name: str) -> Basis:
        """What a check's verdict rests on."""

    def blocker(self, name: str, run: Callable[[str], Result]) -> Result | str | None:
        """What stops a check from running: the result of one that it needs, or the reason that it does not apply."""

    def verdict(self, name: str, error: Exception) -> Result | None:
        """The failure that an error in a check proves, if any. An error that ends the examination is raised again."""
