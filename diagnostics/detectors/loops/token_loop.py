"""A loop that the text alone does not prove, but that the tokens at the end of a reply do."""

import math
import re
from statistics import fmean

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.invitation import Invitation
from tokenglass.diagnostics.detectors.loops import ADVICE, CAUSE, SONG_TOPIC
from tokenglass.engine import Request, structured
from tokenglass.engine.events import Done, Token

_TAIL_TOKENS = 32
_MAX_DISTINCT_PIECES = 5
_MIN_MEAN_PROBABILITY = 0.8  # coin tosses and DNA use as few pieces, but the model is unsure of each
_ONLY_WORDS = re.compile(r"(?:[^\W\d_]|[\s,.'-])+")  # no table, number, code or base64

# How much is read to tell whether repetition is meant.
_REPLY_TOKENS = 600
_PROMPT_MESSAGES = 2
_MESSAGE_CHARACTERS = 4000
_COPIED_CHARACTERS = 40
_ASKS_FOR_REPETITION = re.compile(r"\btimes\b|repeat")


def token_loop(tokens: list[Token], done: Done, length: int, request: Request) -> list[Finding]:
    """A finding if a server ended the reply as a loop, or if it ran into its limit among a few sure pieces.

    `length` is that of the reply's text.
    """
    if done.reported == "loop":
        return _ended_by_server(tokens, length, request)
    settings = request.settings
    if done.finish_reason not in ("length", "context") or settings.ignore_eos or structured.constrains(settings):
        return []

    tail = tokens[-_TAIL_TOKENS:]
    probabilities = [math.exp(min(0, token.logprob)) for token in tail if token.logprob is not None]
    if len(probabilities) < _TAIL_TOKENS:
        return []
    mean_probability = fmean(probabilities)
    pieces = {token.text.strip().lower() for token in tail} - {""}
    if len(pieces) > _MAX_DISTINCT_PIECES or mean_probability < _MIN_MEAN_PROBABILITY:
        return []

    text = "".join(token.text for token in tail)
    is_one_long_word = len(text.split()) == 1
    if is_one_long_word or not _ONLY_WORDS.fullmatch(text) or _may_be_meant(text, tokens, request):
        return []
    message = (
        f"The last {_TAIL_TOKENS} tokens go round in a few pieces, "
        f"and the model is {mean_probability:.0%} sure of each."
    )
    return [Finding("repetition", length - len(text), length, message, CAUSE, ADVICE)]


def _ended_by_server(tokens: list[Token], length: int, request: Request) -> list[Finding]:
    from tokenglass.engine.remote.servers import repeat_limit  # slow to import, and a local reply never needs it

    loop = "".join(token.text for token in tokens[-repeat_limit() :])
    if Invitation.of(request).allows_repetition(loop, len(loop)):
        return []  # that the server cut it is a fault of the exchange
    finding = Finding(
        "repetition",
        start=length - len(loop),
        end=length,
        message="The server ended the reply because one token kept coming.",
        cause="The model loops, or the server cut a run that was meant, such as the zeros of a number.",
        advice="Run `tokenglass why` on this reply.",
    )
    return [finding]


def _may_be_meant(tail_text: str, tokens: list[Token], request: Request) -> bool:
    """Whether the end of a reply is copied from the prompt, is in a code block or a song, or was asked for."""
    reply = "".join(token.text for token in tokens[-_REPLY_TOKENS:])
    prompt = "\n".join(message.content[-_MESSAGE_CHARACTERS:] for message in request.messages[-_PROMPT_MESSAGES:])
    is_copied = tail_text[:_COPIED_CHARACTERS] in prompt
    in_code_block = reply.count("```") % 2 == 1
    is_song = SONG_TOPIC.search(f"{prompt} {reply}".lower()) is not None
    was_asked_for = _ASKS_FOR_REPETITION.search(prompt.lower()) is not None
    return is_copied or in_code_block or is_song or was_asked_for
