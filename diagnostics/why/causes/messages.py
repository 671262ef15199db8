"""The conversation already holds the fault, and the model copies it."""

from functools import cache

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import Finding, kinds_at
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, RuledOut, Ruling, unblamed
from tokenglass.diagnostics.why.inquiry import Effect, Inquiry
from tokenglass.diagnostics.why.trials import Change

_IN_TEXT = kinds_at("computation", "model", "decoding")
_CHARACTERS_SCANNED = 100_000  # at the end of each message
_STAND_IN = "Go on."


def test(inquiry: Inquiry) -> Ruling | None:
    """An earlier reply may have the fault from the same cause as this one, so a faulty message alone proves nothing."""
    kinds = set(inquiry.symptom.kinds) & _IN_TEXT
    if not kinds:
        return None

    @cache
    def same_fault(text: str) -> Finding | None:
        findings = scan_text(text[-_CHARACTERS_SCANNED:])
        return next((finding for finding in findings if finding.kind in kinds), None)

    faulty = [message for message in inquiry.subject.messages if same_fault(message.content)]
    if not faulty:
        return RuledOut("No message has the same fault.")

    def mend(text: str) -> str:
        return _STAND_IN if same_fault(text) else text

    mended = Change("without the messages that have the same fault", rewrite=mend)
    experiment = inquiry.test(mended)
    if experiment.effect is Effect.PERSISTS:
        inquiry.go_on_from(mended)
    if experiment.effect is not Effect.CURES:
        return unblamed(experiment)
    summary = f"The model follows its prompt: a message of the {faulty[0].role} has the same fault."
    return Blamed("prompt", f"{summary} {experiment.account}", "Edit that message, or start a new conversation.")


CAUSE = Cause("messages", "the conversation", test)
