"""A grammar or a schema leaves the model nothing sensible to write, as when it allows endless whitespace."""

from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, Ruling, unblamed
from tokenglass.diagnostics.why.inquiry import Effect, Inquiry
from tokenglass.diagnostics.why.trials import Change


def test(inquiry: Inquiry) -> Ruling | None:
    """A reply that breaks its form is left to the cause `constraint`: without a form, none could."""
    settings = inquiry.subject.recording.request.settings
    symptom = inquiry.symptom
    if not (settings.grammar or settings.json_schema) or not symptom.has_finding or symptom.is_structural:
        return None
    setting, noun = ("grammar", "grammar") if settings.grammar else ("json_schema", "schema")
    experiment = inquiry.test(Change(f"without the {noun}", {setting: None}))
    if experiment.effect is not Effect.CURES:
        return unblamed(experiment)
    summary = f"The {noun} causes the {symptom}. {experiment.account}"
    advice = "See what it forces or leaves unbounded, and describe the form in the prompt: the model is not shown it."
    return Blamed("prompt", summary, advice, setting)


CAUSE = Cause("grammar", "the grammar", test)
