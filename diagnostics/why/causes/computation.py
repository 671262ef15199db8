"""The runtime or the server does not compute what the model's file says."""

from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Cause, NotTested, Result, RuledOut, blamed_with_cures
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Result:
    """A difference from the reference is itself the fault, even in a reply that reads well."""
    subject = inquiry.subject
    comparison = subject.compare()
    if comparison.agrees is None:
        return NotTested(comparison.account, went_wrong=comparison.reference_failed)
    inquiry.log.step(comparison.account)
    if comparison.agrees:
        return RuledOut(comparison.account, basis=subject.reference)
    diagnosis = subject.diagnose()
    advice = diagnosis.advice or REPORT_IT
    return blamed_with_cures(inquiry, diagnosis.summary, diagnosis.cures, advice, subject.reference)


CAUSE = Cause("computation", "the computation", test)
