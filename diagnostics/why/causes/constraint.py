"""A server does not hold the model to a schema, or to a required call."""

from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, NotTested, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.engine import structured

_IN_A_CALL = frozenset({"bad_tool_call", "tool_call_leak", "empty_reply"})


def test(inquiry: Inquiry) -> Ruling | None:
    """Under a constraint, no weakness of the model can break the form. So this cause is never ruled out."""
    subject = inquiry.subject
    symptom = inquiry.symptom
    if not subject.recording.remote or not symptom.is_structural:
        return None
    ids = []
    if "schema_violation" in symptom.kinds:
        ids.append("tools.schema")
    if structured.must_call(subject.recording.request.settings) and not _IN_A_CALL.isdisjoint(symptom.kinds):
        ids.append("tools.required")
    if not ids:
        return None

    inquiry.log.doing("Checking the server's constraints")
    results = list(subject.examine(ids))
    for result in results:
        if result.shows_a_fault:
            summary = f"The server does not enforce constraints. {result.summary}"
            return Blamed("server", summary, result.advice, culprit="sampler", tried=False)
    if any(result.status != "pass" for result in results) or not subject.repeats():
        return NotTested("Neither this request nor the doctor's showed whether the server enforces a constraint.")
    summary = "The server enforces a simple constraint, and not this one."
    advice = "It may ignore this way of asking, such as JSON mode with no schema, or one keyword of the schema."
    return Blamed("server", summary, advice, culprit="sampler", tried=False)


CAUSE = Cause("constraint", "the server's constraints", test)
