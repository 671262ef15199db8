"""A trial runs a reply again with a change. One proves little, because any change gives the model a new roll."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from math import comb
from typing import Any

from tokenglass.diagnostics.recording import Recording

_SIGNIFICANCE = 0.05  # three faulty draws against three clean ones just reach it

# What goes before a greedy request's last text, so that its draws differ as those of a sampled one do by their seeds.
_OPENINGS = ("Hello.", "Now:", "Well:", "Hi.", "Next:", "So:")
MOST_DRAWS = len(_OPENINGS)

# These can change which token is likeliest, and so even a greedy reply.
RANK_CHANGING_SAMPLERS = (
    "ignore_eos",
    "logit_bias",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "dry_multiplier",
    "xtc_probability",
    "typical",
)
FAULTS_FOR_A_RULE = 2  # one could be what a weak model does now and then with any settings


class Outcome(Enum):
    REPRODUCED = "the fault came again"
    CLEAN = "the reply was clean"
    INCONCLUSIVE = "nothing was learnt"


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    seen: str  # in a few words, which never quote the reply
    reply: Recording


@dataclass(frozen=True)
class Change:
    """What a trial does differently from the recorded reply."""

    label: str  # such as "with --temp 0.7"
    settings: Mapping[str, Any] = field(default_factory=dict)  # by name; a server's own samplers go by their fields
    rewrite: Callable[[str], str] | None = None  # applied to each text of the conversation

    def on_top_of(self, base: "Change") -> "Change":
        """Both changes at once, under this one's label."""
        inner = base.rewrite
        outer = self.rewrite
        settings = {**base.settings, **self.settings}
        if inner and outer:
            return Change(self.label, settings, lambda text: outer(inner(text)))
        return Change(self.label, settings, outer or inner)


UNCHANGED = Change("unchanged")


def is_greedy(sampling: Mapping[str, Any]) -> bool:
    """Whether these samplers give the same reply whatever the seed."""
    return sampling.get("temperature") == 0 or sampling.get("top_k") == 1


def is_set(sampling: Mapping[str, Any], name: str, off: Any) -> bool:
    """Whether a sampler is known to have another value than the one that turns it off. An empty one is off too."""
    return sampling.get(name, off) not in (off, [], {}, "")


def reworded(text: str, draw: int) -> str:
    """The last text of a greedy request in this draw. Draw 0 is the recorded one."""
    return f"{_OPENINGS[draw - 1]} {text}" if draw else text


@dataclass
class Tally:
    """The trials of one change, each with another draw."""

    trials: list[Trial] = field(default_factory=list)

    @property
    def reproduced(self) -> int:
        return sum(trial.outcome is Outcome.REPRODUCED for trial in self.trials)

    @property
    def clean(self) -> int:
        return sum(trial.outcome is Outcome.CLEAN for trial in self.trials)

    @property
    def is_mostly_faulty(self) -> bool:
        return self.reproduced > self.clean and self.reproduced >= FAULTS_FOR_A_RULE

    def __str__(self) -> str:
        """What the trials showed, such as "clean in 2 of 3 draws, an error (500) in 1"."""
        (commonest, count), *others = Counter(trial.seen for trial in self.trials).most_common()
        if len(self.trials) == 1:
            return commonest
        rest = [f"{seen} in {times}" for seen, times in others]
        return ", ".join([f"{commonest} in {count} of {len(self.trials)} draws", *rest])


def does_better(changed: Tally, control: Tally) -> bool:
    """Whether the fault is rarer with a change than chance explains, by Fisher's exact test."""
    faulty = changed.reproduced + control.reproduced
    clean = changed.clean + control.clean
    drawn = changed.reproduced + changed.clean
    as_good = sum(comb(faulty, count) * comb(clean, drawn - count) for count in range(changed.reproduced + 1))
    return as_good / comb(faulty + clean, drawn) <= _SIGNIFICANCE
