"""The runtime or the server does not compute what the model's file says."""

from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.why.causes import file_checks
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Cause, NotTested, RuledOut, Ruling, blamed_with_cures
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Ruling:
    """A difference from the reference is itself the fault, even in a reply that reads well."""
    subject = inquiry.subject
    comparison = subject.comparison
    if comparison.agrees is None:
        return NotTested(comparison.account, went_wrong=comparison.went_wrong)
    inquiry.log.step(comparison.account)
    if comparison.agrees:
        return RuledOut(comparison.account, basis=subject.reference)
    if comparison.cache_explains:
        return NotTested("The quantised cache changes this reply so much that a fault beside it would not show.")
    if subject.recording.remote and _is_broken(inquiry):
        return NotTested("The model fails a check here too, and in a broken model mere rounding gives other tokens.")
    diagnosis = subject.diagnose()
    advice = diagnosis.advice or REPORT_IT
    return blamed_with_cures(inquiry, diagnosis.summary, diagnosis.cures, advice, subject.reference)


def _is_broken(inquiry: Inquiry) -> bool:
    """A local comparison needs no such guard, since it measures what rounding does to the model."""
    failure = file_checks.examination(inquiry).failure
    return failure is not None and "gibberish" in table.check(failure.id, "local").explains


CAUSE = Cause("computation", "the computation", test)
