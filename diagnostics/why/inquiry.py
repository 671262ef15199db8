"""The experiments on one subject, which the causes share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, cast

from tokenglass.diagnostics.why.subjects.subject import Runner, Subject
from tokenglass.diagnostics.why.trials import (
    FAULTS_FOR_A_RULE,
    MOST_DRAWS,
    UNCHANGED,
    Change,
    Tally,
    Trial,
    does_better,
)

T = TypeVar("T")

FIRST_DRAWS = 3


class Effect(Enum):
    CURES = "the fault goes with the change"
    PERSISTS = "the fault comes all the same"
    UNKNOWN = "the trials do not tell"


@dataclass(frozen=True)
class Experiment:
    effect: Effect
    account: str  # a sentence
    trials: Sequence[Trial] = ()  # with the change


class Inquiry:
    """Runs trials, and keeps them so that none is run twice."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.log = subject.log
        self.symptom = subject.symptom
        self._base = UNCHANGED  # what every trial has in common
        self._tallies: dict[tuple[Runner, str], Tally] = {}
        self._shared: dict[object, Any] = {}
        self.ruled_out: set[str] = set()  # the names of the causes, so far
        self.blamed: set[str] = set()

    def shared(self, gather: Callable[["Inquiry"], T]) -> T:
        """Evidence that several causes read, gathered once."""
        if gather not in self._shared:
            self._shared[gather] = gather(self)
        return cast(T, self._shared[gather])

    def go_on_from(self, change: Change) -> None:
        """Keep a change in all later trials. It did not end the fault, but it could hide one that does."""
        self.log.step(f"All later trials are run {change.label}, even those called unchanged.")
        self._base = change.on_top_of(self._base)
        self._tallies = {
            (runner, UNCHANGED.label): tally
            for (runner, label), tally in self._tallies.items()
            if label == change.label
        }

    def control(self, draws: int = FIRST_DRAWS) -> Tally:
        """How often the fault comes with nothing changed but the draw."""
        return self.tally(self.subject.runner, UNCHANGED, draws)

    def test(self, change: Change) -> Experiment:
        """Find out whether the fault goes with a change, and not merely with a new draw."""
        runner = self.subject.runner_for(change)
        if runner is None:
            return Experiment(Effect.UNKNOWN, f"It cannot be run {change.label} from here.")
        return self.test_against(runner, change, runner)

    def test_against(self, runner: Runner, change: Change, control_runner: Runner) -> Experiment:
        """Set the draws of a change against unchanged ones, with more of both if the first few leave it open."""
        lead = f"{runner.describe(change)}:"
        for draws in (FIRST_DRAWS, MOST_DRAWS):
            changed = self.tally(runner, change, draws, until_faults=FAULTS_FOR_A_RULE)
            if changed.reproduced >= FAULTS_FOR_A_RULE:
                return Experiment(Effect.PERSISTS, f"{lead} {changed}.", changed.trials)
            if not changed.clean:
                return Experiment(Effect.UNKNOWN, f"{lead} {changed}.")
            control = self.tally(control_runner, UNCHANGED, draws)
            account = f"{lead} {changed}. {control_runner.describe(UNCHANGED)}: {control}."
            if does_better(changed, control):
                return Experiment(Effect.CURES, account)
            if not control.is_mostly_faulty:
                break
        return Experiment(Effect.UNKNOWN, f"{account} That could be chance.")

    def tally(self, runner: Runner, change: Change, draws: int, until_faults: int = MOST_DRAWS) -> Tally:
        """The trials of a change: this many, or fewer once the fault has come `until_faults` times.

        The recorded draw is not among them, since it was picked for its fault.
        """
        tally = self._tallies.setdefault((runner, change.label), Tally())
        known = len(tally.trials)
        while len(tally.trials) < draws and tally.reproduced < until_faults:
            draw = len(tally.trials) + 1
            self.log.doing(f"{runner.describe(change)}: draw {draw}")
            reply = runner.run(change.on_top_of(self._base), draw)
            tally.trials.append(self.symptom.judge(reply))
        if len(tally.trials) > known:
            self.log.step(f"{runner.describe(change)}: {tally}.")
        return tally
