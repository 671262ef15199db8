"""Whether the model was shown a request's tools, and its earlier calls and their results."""

from contextlib import suppress

from tokenglass.diagnostics.doctor import table
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.engine import structured
from tokenglass.engine.text.template import uses_tools


def checked(inquiry: Inquiry) -> list[str]:
    """The doctor's checks of the parts that this request has, if they can explain its symptom."""
    request = inquiry.subject.recording.request
    ids = []
    if structured.offered(request.settings):
        ids.append("tools.offered")
    if uses_tools(request.messages):
        ids += ["tools.history", "tools.encoding"]
    return [id for id in ids if table.check(id, "local").explains.intersection(inquiry.symptom.kinds)]


def unshown(inquiry: Inquiry) -> Result | None:
    """The first of those checks which says that a part does not reach the model as it is."""
    subject = inquiry.subject
    for result in subject.examine(checked(inquiry)):
        # Tokenglass writes in what a template leaves out and warns of, and a server does not.
        is_lost = result.status == "fail" or (result.status == "warn" and subject.recording.remote)
        if is_lost or (result.id == "tools.offered" and result.status != "pass" and _has_no_place_for_tools(inquiry)):
            inquiry.log.explanation.evidence[result.id] = result.evidence
            return result
    return None


def _has_no_place_for_tools(inquiry: Inquiry) -> bool:
    with suppress(Inconclusive):
        abilities = inquiry.subject.client().abilities
        return abilities is not None and not abilities.shows_tools
    return False
