"""A server cut the prompt to fit its context, and said nothing."""

from tokenglass.diagnostics.why.causes import prompt_flaws
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply


def test(inquiry: Inquiry) -> Ruling | None:
    """The cut is itself the fault, whatever the reply looks like."""
    server = inquiry.subject
    if not isinstance(server, ServerReply):
        return None
    cut = server.cut_prompt()
    if cut is None:
        return None
    if not server.endpoint.server.hides_cut_prompts and prompt_flaws.lost_message(server):
        return None  # the template left it out, and a larger context would not help
    return Blamed("server", f"The server cut the prompt and gave no error. {cut.message}", cut.advice, "context")


CAUSE = Cause("truncation", "a cut prompt", test)
