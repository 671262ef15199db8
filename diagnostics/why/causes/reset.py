"""Putting settings back to their defaults, to see whether the fault goes. Several causes do this."""

from typing import Any, NamedTuple

from tokenglass.diagnostics.why.inquiry import Effect, Experiment, Inquiry
from tokenglass.diagnostics.why.trials import Change


class Reset(NamedTuple):
    defaults: dict[str, Any]  # the settings that were put back, with the values that they were given
    flag: str  # how the user does that
    experiment: Experiment

    @property
    def cures(self) -> bool:
        return self.experiment.effect is Effect.CURES

    @property
    def setting(self) -> str:
        return next(iter(self.defaults))


def undo(inquiry: Inquiry, defaults: dict[str, Any]) -> Reset:
    """Try all of these at once. If that ends the fault, look for one that does so alone."""
    together = undo_together(inquiry, defaults)
    if not together.cures or len(defaults) == 1:
        return together
    for name, value in defaults.items():
        alone = undo_together(inquiry, {name: value})
        if alone.cures:
            return alone
    return together


def undo_together(inquiry: Inquiry, defaults: dict[str, Any]) -> Reset:
    change = change_to(inquiry, defaults)
    return Reset(defaults, inquiry.subject.describe(defaults), inquiry.test(change))


def change_to(inquiry: Inquiry, values: dict[str, Any]) -> Change:
    return Change(f"with {inquiry.subject.describe(values)}", values)
