"""A server gets the reply wrong only when it sends it in pieces."""

from tokenglass.diagnostics.detectors.reply.call_loop import signature
from tokenglass.diagnostics.doctor.answer import quote
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, NotTested, RuledOut, Ruling
from tokenglass.diagnostics.why.causes.probe import probe
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects import greedy
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.trials import Outcome
from tokenglass.engine.text.parser import split
from tokenglass.engine.text.prefix import common_prefix_length

_PAIRS = 2
_LEAD_CHARACTERS = 20  # shown before a difference


def test(inquiry: Inquiry) -> Ruling | None:
    """Streaming changes no token, so the very same draw is sent in both ways, in turn."""
    server = inquiry.subject
    symptom = inquiry.symptom
    if not isinstance(server, ServerReply) or not server.runner.api.is_streamed(server.runner.body):
        return None
    if not symptom:
        return _compare_with_whole(inquiry)
    if not server.repeats():
        return NotTested(f"The {symptom} did not come again in a stream.")
    for _ in range(_PAIRS):
        whole = server.resends.send(server.runner.unstreamed(server.runner.body), "not streamed")
        if whole.outcome is Outcome.REPRODUCED:
            return RuledOut(f"The {symptom} also comes in a reply that is not streamed.")
        if whole.reply.text.strip() == server.resends.as_recorded.reply.text.strip() and not symptom.is_structural:
            return RuledOut("A reply that is not streamed has the same text.")
        if whole.outcome is Outcome.INCONCLUSIVE:
            return NotTested(f"Not streamed: {whole.seen}.")
        if server.resends.send(server.runner.body, "streamed once more").outcome is not Outcome.REPRODUCED:
            return NotTested(f"The {symptom} does not come each time in a stream.")
    advice = f"Turn streaming off. {REPORT_IT}"
    return Blamed("server", f"The {symptom} comes only in a streamed reply.", advice, "stream", culprit="parser")


@probe
def _compare_with_whole(server: ServerReply, _inquiry: Inquiry) -> Ruling | None:
    """A stream can lose a piece and still read well. A greedy reply must be the same in both ways."""
    runner = server.runner
    body = runner.uncached(greedy.greedy_body(server.endpoint.server, runner))
    pairs = set()
    for _ in range(_PAIRS):
        server.log.doing("Comparing a streamed reply with a whole one")
        streamed = runner.send(body)
        whole = runner.send(runner.unstreamed(body))
        if streamed.error or whole.error:
            return None
        if _are_the_same(streamed, whole):
            return RuledOut("A greedy reply is the same streamed and whole.")
        pairs.add((_content(streamed), _content(whole)))
    if len(pairs) > 1:
        return NotTested("Greedy replies vary, so a streamed one cannot be compared with a whole one.")
    in_stream, as_whole = pairs.pop()
    lead_end = max(0, common_prefix_length(in_stream, as_whole) - _LEAD_CHARACTERS)
    start = in_stream.rfind(" ", 0, lead_end) + 1
    difference = f"{quote(in_stream[start:])} in a stream, and {quote(as_whole[start:])} whole"
    summary = f"The server's chunks do not add up to its whole reply. Each time, the same request gives {difference}."
    return Blamed("server", summary, REPORT_IT, "stream")


def _content(reply: Recording) -> str:
    """The answer and the calls. Servers differ in the spacing, and in whether they send a given start back."""
    echo = reply.text[: greedy.echoed_length(reply)]
    answer = " ".join(split(reply.parts).answer.removeprefix(echo).rstrip("\ufffd").split())
    calls = signature(reply.calls) if reply.done and reply.done.ended else ()
    return answer + "".join(f" {name}({arguments})" for name, arguments in calls)


def _are_the_same(streamed: Recording, whole: Recording) -> bool:
    """Where the limit cuts a reply, a parser may be holding back its end."""
    shorter, longer = sorted([_content(streamed), _content(whole)], key=len)
    was_cut = not all(reply.done and reply.done.ended for reply in (streamed, whole))
    return longer.startswith(shorter) if was_cut else shorter == longer


CAUSE = Cause("streaming", "streaming", test)
