"""What an adapter and an override have in common: each is meant to change what the model computes."""

from collections.abc import Collection

from tokenglass.configs import SPECS
from tokenglass.diagnostics.why.causes import file_checks, reset
from tokenglass.diagnostics.why.causes.cause import Blamed, NotTested, RuledOut, Ruling, unblamed
from tokenglass.diagnostics.why.explanation import Verdict
from tokenglass.diagnostics.why.inquiry import Effect, Inquiry


def test(inquiry: Inquiry, names: Collection[str], verdict: Verdict, noun: str, advice: str) -> Ruling | None:
    """Blame such settings only if the symptom goes with them, or a check of the file fails only with them."""
    subject = inquiry.subject
    defaults = {name: SPECS[name].default for name in names}
    in_use = {name: default for name, default in defaults.items() if subject.runtime.get(name, default) != default}
    if not in_use:
        return None
    failure = file_checks.examination(inquiry).failure
    harm = failure if failure and failure.evidence.get("setting") in in_use else None
    flaws = [harm.summary] if harm else []

    if inquiry.symptom:
        undone = reset.undo(inquiry, in_use)
        if undone.cures:
            summary = f"{noun} causes the {inquiry.symptom}. {undone.experiment.account}"
            return Blamed(verdict, summary, f"Run it with {undone.flag}{advice}", undone.setting, undone.flag)
        if not harm or undone.experiment.effect is Effect.PERSISTS:
            return unblamed(undone.experiment, flaws)
    if harm:
        name = harm.evidence["setting"]
        flag = subject.describe({name: in_use[name]})
        summary = f"{noun} harms the model. {harm.summary}"
        return Blamed(verdict, summary, f"Run it with {flag}{advice}", name, flag, tried=False)
    if isinstance(subject.file, str):
        return NotTested(subject.file)
    return RuledOut("No check of the file fails because of it.")
