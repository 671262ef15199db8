"""The model can write this reply well, and this draw did not: it was unlucky, or needs more or less left to chance."""

from typing import Any

from tokenglass.diagnostics.why.causes import reset, sampler
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import FIRST_DRAWS, Inquiry
from tokenglass.diagnostics.why.trials import MOST_DRAWS, Tally, does_better, is_greedy

_LEAST_CLEAN_DRAWS = 2


def test(inquiry: Inquiry) -> Ruling | None:
    subject = inquiry.subject
    symptom = inquiry.symptom
    if not symptom or symptom.is_error:
        return None
    more_chance = sampler.less_chance_than_usual(subject.sampling)
    if is_greedy(subject.sampling):
        if not subject.repeats():
            return NotTested(f"The same greedy request does not give the {symptom} now: it was the server's state.")
        return _with_other_chance(inquiry, more_chance, "Greedy decoding")

    control = _other_draws(inquiry)
    account = f"With other seeds: {control}."
    if not control.reproduced and not subject.repeats():
        return NotTested(f"The {symptom} did not come again, so it may have been the server's state. {account}")
    if control.is_mostly_faulty and more_chance:
        return _with_other_chance(inquiry, more_chance, "Leaving so little to chance", control)
    if control.is_mostly_faulty:
        return _with_other_chance(inquiry, {"temperature": 0}, "Sampling, even with the usual settings,", control)
    if control.clean < _LEAST_CLEAN_DRAWS:
        return NotTested(account)
    if symptom.is_beyond_a_working_model and "computation" not in inquiry.ruled_out:
        return NotTested(f"A faulty server, too, gives the {symptom} only in some draws. {account}")
    summary = f"An unlucky draw gave the {symptom}. {account}"
    return Blamed("sampling", summary, "Regenerate.", "seed", culprit="sampler")


def _other_draws(inquiry: Inquiry) -> Tally:
    control = inquiry.control()
    is_mixed = control.reproduced and control.clean
    return inquiry.control(MOST_DRAWS) if is_mixed else control


def _with_other_chance(inquiry: Inquiry, values: dict[str, Any], blamed: str, control: Tally | None = None) -> Ruling:
    """Try the other way to decode, for a fault that is known to come as a rule. Any faulty draw rules this out.

    A greedy reply needs no `control`, since it has no other draw.
    """
    change = reset.change_to(inquiry, values)
    runner = inquiry.subject.runner_for(change)
    if runner is None:
        return NotTested(f"It cannot be run {change.label} from here.")
    tally = inquiry.tally(runner, change, FIRST_DRAWS, until_faults=1)
    if control and not does_better(tally, control):
        tally = inquiry.tally(runner, change, MOST_DRAWS, until_faults=1)
    account = f"{runner.describe(change)}: {tally}."
    if tally.reproduced:
        return RuledOut(account)
    if tally.clean < FIRST_DRAWS or (control and not does_better(tally, control)):
        return NotTested(account)
    flag = inquiry.subject.describe(values)
    summary = f"{blamed} causes the {inquiry.symptom}. {account}"
    return Blamed("sampling", summary, f"Use {flag}.", next(iter(values)), flag, "sampler")


CAUSE = Cause("draw", "the draw", test)
