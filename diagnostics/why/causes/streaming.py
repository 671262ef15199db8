"""A server gets the reply wrong only when it sends it in pieces."""

from tokenglass.diagnostics.why.causes import parser
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.trials import Outcome

_PAIRS = 2


def test(inquiry: Inquiry) -> Ruling | None:
    """Streaming changes no token, so the very same draw is sent in both ways, in turn."""
    server = inquiry.subject
    symptom = inquiry.symptom
    if not isinstance(server, ServerReply) or not symptom or not server.runner.api.is_streamed(server.runner.body):
        return None
    if not server.repeats():
        return NotTested(f"The {symptom} did not come again in a stream.")
    for _ in range(_PAIRS):
        whole = server.send(server.runner.unstreamed(server.runner.body), "not streamed")
        if whole.outcome is Outcome.REPRODUCED:
            return RuledOut(f"The {symptom} also comes in a reply that is not streamed.")
        if whole.reply.text.strip() == server.as_recorded().reply.text.strip() and not symptom.is_structural:
            return RuledOut("A reply that is not streamed has the same text.")
        if whole.outcome is Outcome.INCONCLUSIVE:
            return NotTested(f"Not streamed: {whole.seen}.")
        if server.send(server.runner.body, "streamed once more").outcome is not Outcome.REPRODUCED:
            return NotTested(f"The {symptom} does not come each time in a stream.")
    advice = parser.ADVICE if symptom.is_structural else f"Turn streaming off. {REPORT_IT}"
    return Blamed("server", f"The {symptom} comes only in a streamed reply.", advice, "stream", culprit="parser")


CAUSE = Cause("streaming", "streaming", test)
