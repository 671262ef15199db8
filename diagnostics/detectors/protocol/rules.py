"""The table of each API's rules, and the findings that they give."""

from collections.abc import Callable
from typing import NamedTuple

from tokenglass.configs import one_line
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.protocol import anthropic_messages, embeddings, ollama, openai, openai_responses
from tokenglass.diagnostics.detectors.protocol.frames import Frame, Framing, frames_in, framing_of
from tokenglass.diagnostics.detectors.protocol.review import CHOKES, Review, Violation
from tokenglass.diagnostics.detectors.protocol.settings import ignored_settings
from tokenglass.diagnostics.detectors.vectors import Vector, bad_vectors, summarised
from tokenglass.engine import Reply
from tokenglass.engine.events import Received
from tokenglass.engine.remote.apis import api_named
from tokenglass.engine.remote.apis.anthropic_messages import ANTHROPIC_MESSAGES
from tokenglass.engine.remote.apis.api import Api
from tokenglass.engine.remote.apis.embeddings import EmbeddingApi
from tokenglass.engine.remote.apis.ollama_chat import OLLAMA_CHAT
from tokenglass.engine.remote.apis.ollama_embed import OLLAMA_EMBED
from tokenglass.engine.remote.apis.ollama_generate import OLLAMA_GENERATE
from tokenglass.engine.remote.apis.openai_chat import OPENAI_CHAT
from tokenglass.engine.remote.apis.openai_completions import OPENAI_COMPLETIONS
from tokenglass.engine.remote.apis.openai_embeddings import OPENAI_EMBEDDINGS
from tokenglass.engine.remote.apis.openai_responses import OPENAI_RESPONSES
from tokenglass.engine.remote.servers.server import reply_id

_QUOTED_CHARACTERS = 320
_FRAMINGS = {"events": "server-sent events", "lines": "lines of JSON", "whole": "one JSON object"}
_ADVICE = "Run `tokenglass why`, which sends the request again, and report it to the server's makers."


class _Rules(NamedTuple):
    whole: Callable[[Review], None]
    stream: Callable[[Review], None] | None


# llama-server's own /completion has no specification but its source.
_RULES: dict[Api, _Rules] = {
    OPENAI_CHAT: _Rules(openai.check_whole, openai.check_stream),
    OPENAI_COMPLETIONS: _Rules(openai.check_whole, openai.check_stream),
    OPENAI_RESPONSES: _Rules(openai_responses.check_whole, openai_responses.check_stream),
    OPENAI_EMBEDDINGS: _Rules(embeddings.check_openai, None),
    ANTHROPIC_MESSAGES: _Rules(anthropic_messages.check_whole, anthropic_messages.check_stream),
    OLLAMA_CHAT: _Rules(ollama.check, ollama.check),
    OLLAMA_GENERATE: _Rules(ollama.check, ollama.check),
    OLLAMA_EMBED: _Rules(embeddings.check_ollama, None),
}


class Judgement(NamedTuple):
    findings: list[Finding]
    tolerated: list[str]  # a sentence for each violation that clients are known to get past
    vectors: list[Vector]


def judge(received: Received, reply: Reply) -> Judgement:
    """What a response shows that its text does not. `reply` is what the reader made of it."""
    api = api_named(received.api)
    framing = framing_of(received.body, may_be_lines=received.streamed and api.streams_lines)
    frames = frames_in(received.body, framing)
    if any(frame.event == "error" or frame.record.get("error") for frame in frames):
        return Judgement([], [], [])  # the error is the fault, and excuses whatever is missing
    may_end_inside_a_chunk = not received.complete and (received.from_file or not received.body.endswith(b"\n"))
    if may_end_inside_a_chunk and frames and frames[-1].flaw:
        frames.pop()
    if api not in _RULES or not frames:
        return Judgement([], [], [])

    abridged = received.from_file and not any(_has_envelope(frame) for frame in frames)
    review = Review(api, received.request, reply, frames, complete=received.complete, abridged=abridged)
    _apply_rules(review, received, framing)
    end = len(reply.text)
    findings = []
    tolerated = []
    for violation in review.violations.values():
        if violation.tolerated:
            tolerated.append(
                f"The response departs from its API in a way that most clients get past: {violation.problem}."
            )
        else:
            findings.append(_finding(violation, end, quotable=received.quotable))

    vectors: list[Vector] = []
    if isinstance(api, EmbeddingApi):
        request = received.request or {}
        vectors = summarised(api.vectors_in(frames[0].record), api.inputs(request))
        is_float32 = request.get("embed_dtype", "float32") == "float32"  # vLLM can pack others
        findings += bad_vectors(vectors, request.get("dimensions") if is_float32 else None)
    elif received.request is not None:
        findings += ignored_settings(review, received.request)
    return Judgement(findings, tolerated, vectors)


def _has_envelope(frame: Frame) -> bool:
    """Every server names its model, or gives its reply an id. Whoever shortens a response drops those first."""
    return bool(frame.record.get("model") or reply_id(frame.record))


def _apply_rules(review: Review, received: Received, framing: Framing) -> None:
    rules = _RULES[review.api]
    unreadable = [frame for frame in review.frames if frame.flaw]
    for frame in unreadable:
        review.flag(frame, "data" if framing == "events" else "body", str(frame.flaw), CHOKES)
    if unreadable:  # a client ends there, and the rules would only miss what those chunks held
        return
    if not received.from_file:  # in a file, people leave out blank lines, and pair a response with a like request
        _check_framing(review, received, framing)
    if framing == "whole":
        rules.whole(review)
    elif rules.stream:
        rules.stream(review)


def _check_framing(review: Review, received: Received, framing: Framing) -> None:
    streamed_as: Framing = "lines" if review.api.streams_lines else "events"
    due = streamed_as if received.streamed else "whole"
    if framing != due:
        predicate = f"is {str(received.streamed).lower()}, so {_FRAMINGS[due]} must come, and not {_FRAMINGS[framing]}"
        review.flag(review.frames[0], "stream", predicate, "The official client reads no reply from it.")
    for frame in review.frames:
        if frame.is_joined:
            review.flag(frame, "data", "has no blank line between it and the chunk before", CHOKES)


def _finding(violation: Violation, end: int, *, quotable: bool) -> Finding:
    """Its span is empty, at the end of the text."""
    frame = violation.frame
    place = f"Chunk {frame.number}" if frame.number else "The response"
    if quotable:
        message = f"{violation.problem}. {place}: {_quotation(frame, violation.field)}"
    else:
        message = f"`{violation.field}` breaks the API's rules. {place} is not quoted, since the reply spells a key."
    return Finding("protocol_violation", end, end, message, violation.effect, _ADVICE, violation.field)


def _quotation(frame: Frame, field: str) -> str:
    """The chunk as it was sent; or of a long one, the stretch around the field."""
    text = frame.text
    if len(text) <= _QUOTED_CHARACTERS:
        return one_line(text)
    keys = [key.removesuffix("[]") for key in reversed(field.split("."))]
    position = next((text.rfind(f'"{key}"') for key in keys if f'"{key}"' in text), 0)
    start = max(0, min(position - _QUOTED_CHARACTERS // 3, len(text) - _QUOTED_CHARACTERS))
    stretch = text[start : start + _QUOTED_CHARACTERS]
    before = "…" if start else ""
    after = "…" if start + _QUOTED_CHARACTERS < len(text) else ""
    return one_line(before + stretch + after)
