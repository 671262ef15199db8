"""Settings of a request that its response shows were not obeyed. `reply/structure.py` has the tool choice."""

from collections.abc import Iterator

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.protocol.review import Review
from tokenglass.diagnostics.detectors.reply.stop_strings import ignored, ignored_stop
from tokenglass.diagnostics.detectors.reply.truncation import least_tokens_in
from tokenglass.engine.remote.apis.api import Record, records_in
from tokenglass.engine.remote.assembler import reasoning_and_content

_SPARE_TOKENS = 3  # a server may finish a character, or count the end token


def ignored_settings(review: Review, request: Record) -> Iterator[Finding]:
    reply = review.reply
    api = review.api
    reasoning, _ = reasoning_and_content(reply.tokens, reply.done)
    end = len(reply.text)
    written = review.written
    yield from ignored_stop(written, api.stop_strings(request), offset=end - len(written))

    limit = api.limit(request)
    excess = _excess(review, request, limit, written, has_reasoning=bool(reasoning)) if limit else None
    if excess:
        field = api.limit_field(request)
        yield ignored(field, f"`{field}` is {limit:,}, and {excess}.", end, end)

    if len(reply.calls) > 1 and api.forbids_parallel_calls(request):
        message = f"The request allows one tool call, and {len(reply.calls)} came."
        yield ignored("parallel_tool_calls", message, end, end)

    choices = {
        str(choice.get("index")) for frame in review.frames for choice in records_in(frame.record.get("choices"))
    }
    asked = api.choice_count(request)
    if review.complete and reply.done and asked and 0 < len(choices) < asked and "None" not in choices:
        yield ignored("n", f"The request asks for {asked} replies, and {len(choices)} came.", end, end)


def _excess(review: Review, request: Record, limit: int, written: str, *, has_reasoning: bool) -> str | None:
    """How a reply shows that it ran past its limit. Some servers leave reasoning out of the limit."""
    counted = review.reply.completion_tokens
    choices = review.api.choice_count(request) or 1
    if counted and counted <= (limit + _SPARE_TOKENS) * choices:
        return None
    if counted and not has_reasoning:
        return f"the server counts {counted:,} tokens in the reply"
    least = least_tokens_in(written)
    if least > limit + _SPARE_TOKENS:
        return f"the reply has at least {least:,} tokens"
    return None
