"""A server turns the right tokens into the wrong text."""

from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.why.causes import file_checks
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry


def test(inquiry: Inquiry) -> Ruling | None:
    """The doctor has the server write text of its own choosing. A local reply's decoding is among the file's checks."""
    subject = inquiry.subject
    checks = table.selected("server", ["detokenizer"])
    ids = [check.id for check in checks if not check.explains.isdisjoint(inquiry.symptom.kinds)]
    if not subject.recording.remote or not ids:
        return None
    if file_checks.examination(inquiry).failure:
        return NotTested("The server's file is faulty, so a fault of its own would not show.")
    inquiry.log.doing("Checking how the server decodes")
    results = list(subject.examine(ids))
    for result in results:
        if result.shows_a_fault:
            inquiry.log.explanation.evidence[result.id] = result.evidence
            summary = f"The server garbles text, whatever the prompt. {result.summary}"
            return Blamed("server", summary, REPORT_IT)
    unfinished = [result for result in results if result.status != "pass"]
    if unfinished:
        return NotTested(f"The check {unfinished[0].id} did not decide.")
    return RuledOut("The server decodes the doctor's own replies correctly.")


CAUSE = Cause("decoding", "the server's decoding", test)
