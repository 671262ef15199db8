"""A server lost a call, an answer or the bounds of the reasoning, which the model wrote as it should."""

from dataclasses import replace

from tokenglass.diagnostics.doctor.answer import Answer
from tokenglass.diagnostics.doctor.chat import tools
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.causes.cause import Blamed, Cause, RuledOut, Ruling
from tokenglass.diagnostics.why.inquiry import Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.engine import structured
from tokenglass.engine.text.parser import is_field_reasoning, split

_ADVICE = "Give the server a template that it can parse, or the right parser, and report it with this trace."
_SIMPLE_QUESTIONS = ("Say hello.", "Name a colour.")
_REASONING_ROOM = 768  # tokens


def test(inquiry: Inquiry) -> Ruling | None:
    server = inquiry.subject
    symptom = inquiry.symptom
    if not isinstance(server, ServerReply) or not symptom.is_structural:
        return None
    inquiry.log.doing("Checking the server's parser")
    recording = server.recording
    settings = server.settings.changed(max_tokens=symptom.room)
    answer = Answer(replace(recording.request, settings=settings, scored=False), recording)

    offers_tools = bool(structured.offered(settings))
    if offers_tools or "empty_reply" in symptom.kinds:
        loss = tools.how_call_was_lost(server.client(), answer)
        if loss:
            what = "made a call" if offers_tools else "wrote a reply"
            return _blamed(f"The model {what}, and the server lost it: {loss}.", _ADVICE)
    if tools.json_came_as_reasoning(answer):
        return _blamed("The server took the JSON for reasoning.", "Try --thinking off.")
    if _has_only_reasoning(recording) and _answers_only_in_reasoning(server):
        summary = (
            "The server puts the answer in the reasoning, and leaves the content empty. So too for a mere greeting."
        )
        return _blamed(
            summary, "Check that its reasoning parser and its template suit this model, or turn the parser off."
        )
    if "reasoning_leak" in symptom.kinds and not any(map(is_field_reasoning, recording.parts)):
        summary = "The model marked its reasoning, and the server did not set it apart."
        return _blamed(summary, "Turn on the reasoning parser for this model's format.")
    return RuledOut("Nothing shows that the model wrote a call or an answer which the server then lost.")


def _has_only_reasoning(reply: Recording) -> bool:
    reasoning, answer, _ = split(reply.parts)
    is_whole = reply.done is not None and reply.done.ended
    return is_whole and bool(reasoning.strip()) and not answer.strip() and not reply.calls


def _answers_only_in_reasoning(server: ServerReply) -> bool:
    """A model may now and then end its turn inside its reasoning, but not for every simple question."""
    runner = server.runner
    for question in _SIMPLE_QUESTIONS:
        body = runner.api.question(str(server.settings.model), question) | {
            "stream": runner.api.is_streamed(runner.body)
        }
        if not _has_only_reasoning(runner.send(runner.limited(body, _REASONING_ROOM))):
            return False
    return server.repeats()


def _blamed(summary: str, advice: str) -> Blamed:
    return Blamed("server", summary, advice, culprit="parser")


CAUSE = Cause("parser", "the server's parser", test)
