"""The rules of Ollama's own chat and generate APIs. A whole response is a stream of one line."""

from tokenglass.diagnostics.detectors.protocol.frames import Frame
from tokenglass.diagnostics.detectors.protocol.review import ENDS_EARLY, UNCOUNTED, Review
from tokenglass.engine.remote.apis.api import records_in
from tokenglass.engine.remote.apis.ollama_chat import OLLAMA_CHAT
from tokenglass.engine.text.literals import member


def check(review: Review) -> None:
    lines = [frame for frame in review.frames if frame.record]
    last = None
    for frame in lines:
        if last:
            review.flag(frame, "done", "was true before the last line", ENDS_EARLY)
        if review.api is OLLAMA_CHAT:
            _check_message(review, frame)
        else:
            review.expect(frame, "response", frame.record.get("response"), str)
        if review.expect(frame, "done", frame.record.get("done"), bool, optional=True) and frame.record["done"]:
            last = last or frame

    calls = [(frame, call) for frame in lines for call in records_in(member(frame.record, "message", "tool_calls"))]
    review.check_call_ids("tool_calls[].id", [(frame, call["id"]) for frame, call in calls if call.get("id")])
    if last:
        _check_last_line(review, last)
    elif review.complete and lines:
        review.flag_no_end(lines[-1], "done")


def _check_message(review: Review, frame: Frame) -> None:
    message = frame.record.get("message")
    if not review.expect(frame, "message", message, dict):
        return
    review.expect(frame, "message.role", member(message, "role"), str)
    review.expect(frame, "message.content", member(message, "content"), str, optional=True)
    review.expect(frame, "message.tool_calls", member(message, "tool_calls"), list, optional=True)
    for call in records_in(member(message, "tool_calls")):
        review.expect(frame, "tool_calls[].function.name", member(call, "function", "name"), str)
        review.expect(frame, "tool_calls[].function.arguments", member(call, "function", "arguments"), dict)


def _check_last_line(review: Review, frame: Frame) -> None:
    """Ollama leaves out a count that is 0, and older versions that of a prompt which was all cached."""
    record = frame.record
    reason = record.get("done_reason")
    review.expect(frame, "done_reason", reason, str, tolerated=True)
    if reason == "stop":
        review.check_natural_end(frame, "done_reason", reason)
    elif reason == "length":
        review.check_cut_end(frame, "done_reason", reason)
    prompt = ("prompt_eval_count", record.get("prompt_eval_count", 1))
    if "eval_count" in record:
        review.check_counts(frame, prompt, ("eval_count", record["eval_count"]))
    elif review.reply.text.strip():
        review.flag_missing(frame, "eval_count", UNCOUNTED)
