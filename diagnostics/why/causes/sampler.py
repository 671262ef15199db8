"""A sampler makes the model write what it would not: too much chance, a penalty, a bias or a stop string."""

from typing import Any

from tokenglass.configs import SPECS
from tokenglass.diagnostics.why.causes import reset
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, RuledOut, Ruling, unblamed
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.subject import Subject
from tokenglass.diagnostics.why.trials import RANK_CHANGING_SAMPLERS, is_greedy, is_set
from tokenglass.engine.text.parser import split

# These decide how much is left to chance. Too little of it is the cause `draw`, which is tested after the file.
_CHANCE = ("temperature", "top_k", "top_p", "min_p")
_CUTTING_SHORT = ("stop", "reasoning_budget")  # they can only leave a reply without its end


def test(inquiry: Inquiry) -> Ruling | None:
    subject = inquiry.subject
    if not inquiry.symptom:
        return None
    defaults = _suspects(inquiry)
    if not defaults:
        return RuledOut("No sampler that is known to be on could cause it.")
    if "stop" in defaults and "empty_reply" in inquiry.symptom.kinds and _begins_with_a_stop_string(inquiry):
        summary = "The reply is empty because it begins with one of the request's stop strings."
        flag = subject.describe({"stop": ()})
        return Blamed("sampling", summary, f"Run it with {flag}, or with another stop string.", "stop", flag, "sampler")
    undone = reset.undo(inquiry, defaults)
    if not undone.cures:
        return unblamed(undone.experiment)
    values = ", ".join(_value_in_words(subject, name) for name in undone.defaults)
    summary = f"Sampling causes the {inquiry.symptom}: {values}. {undone.experiment.account}"
    return Blamed("sampling", summary, f"Run it with {undone.flag}.", undone.setting, undone.flag, "sampler")


def _begins_with_a_stop_string(inquiry: Inquiry) -> bool:
    """Make the very same draw without them. Any other draw may begin otherwise."""
    change = reset.change_to(inquiry, {"stop": ()})
    runner = inquiry.subject.runner_for(change)
    if runner is None:
        return False
    answer = split(runner.run(change, draw=0).parts).answer
    stops = inquiry.subject.recording.request.settings.stop
    return any(stop in answer and not answer.partition(stop)[0].strip() for stop in stops if answer.strip())


def _suspects(inquiry: Inquiry) -> dict[str, Any]:
    """The samplers that could cause the fault, each with its usual value."""
    subject = inquiry.subject
    sampling = subject.sampling
    suspects = {}
    if not is_greedy(sampling):
        suspects = {name: SPECS[name].default for name in _CHANCE if extra_chance(sampling, name) > 0}
    if "temperature" not in sampling:  # it is the server's own, and may be anything
        suspects["temperature"] = SPECS["temperature"].default
    names = [*RANK_CHANGING_SAMPLERS, "top_n_sigma"]
    if inquiry.symptom.is_structural:
        names += _CUTTING_SHORT
    neutral = {name: SPECS[name].default for name in names} | dict(subject.other_samplers)
    return suspects | {name: off for name, off in neutral.items() if is_set(sampling, name, off)}


def less_chance_than_usual(sampling: dict[str, Any]) -> dict[str, Any]:
    """The samplers that leave less to chance than Tokenglass's defaults do, each with that default."""
    return {name: SPECS[name].default for name in _CHANCE if extra_chance(sampling, name) < 0}


def extra_chance(sampling: dict[str, Any], name: str) -> float:
    """Above 0 if a sampler leaves more to chance than its default does, and below 0 if less."""
    value = sampling.get(name)
    if not isinstance(value, int | float):
        return 0
    if name == "top_k" and value <= 0:  # which turns it off
        return 1
    difference: float = value - SPECS[name].default
    return -difference if name == "min_p" else difference


def _value_in_words(subject: Subject, name: str) -> str:
    if name not in subject.sampling:
        return f"{name} is the server's default"
    value = subject.sampling[name]
    shown = "set" if isinstance(value, list | tuple | dict | str) else value  # a stop string is the user's own text
    origin = ", by the server's default" if subject.is_server_default(name) else ""
    return f"{name} is {shown}{origin}"


CAUSE = Cause("sampler", "the samplers", test)
