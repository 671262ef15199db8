"""A loop that the text alone does not prove, but that the tokens at the end of a reply do."""

import math
import re
from statistics import fmean

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.loops.repetition import SONG_TOPIC, Repetition
from tokenglass.engine import Request, structured
from tokenglass.engine.events import Done, Token

_RUN, _KINDS, _SURE = 32, 5, 0.8  # tokens, of which so few differ, drawn with this mean probability
_WORDS = re.compile(r"(?:[^\W\d_]|[\s,.'-])+")  # no table, number, code or base64
_OLLAMA = 30


def token_loop(tokens: list[Token], done: Done, length: int, request: Request) -> list[Finding]:
    """Coin tosses and DNA use as few tokens, but the model is unsure of each. `length` is that of the text."""
    if done.reported == "loop":
        start = length - sum(len(token.text) for token in tokens[-_OLLAMA:])
        cause = "The model loops, or the server cut a run that was meant, such as the zeros of a number."
        message = "The server ended the reply because one token kept coming."
        return [Finding("repetition", start, length, message, cause, "Run `tokenglass why` on this reply.")]
    run, settings = tokens[-_RUN:], request.settings
    chances = [math.exp(min(0, token.logprob)) for token in run if token.logprob is not None]
    if (
        done.finish_reason not in ("length", "context")
        or len(chances) < _RUN
        or settings.ignore_eos
        or structured.constrains(settings)
    ):
        return []
    text, kinds = "".join(token.text for token in run), {token.text.strip().lower() for token in run} - {""}
    whole = "".join(token.text for token in tokens[-600:])
    said = "\n".join(message.content[-4000:] for message in request.messages[-2:])
    meant = (
        text[:40] in said
        or whole.count("```") % 2
        or SONG_TOPIC.search(f"{said} {whole}".lower())
        or re.search(r"\btimes\b|repeat", said.lower())
    )
    if (
        len(kinds) > _KINDS
        or fmean(chances) < _SURE
        or not _WORDS.fullmatch(text)
        or text.strip() == "".join(text.split()) != ""
        or meant
    ):
        return []
    message = f"The last {_RUN} tokens go round in a few pieces, and the model is {fmean(chances):.0%} sure of each."
    return [Finding("repetition", length - len(text), length, message, Repetition.cause, Repetition.advice)]
