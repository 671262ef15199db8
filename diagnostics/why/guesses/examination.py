"""Finding a reply's guesses with whatever is at hand: its recorded probabilities, its model, a reference."""

from typing import NamedTuple

from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses.claims import Passage, find_claims
from tokenglass.diagnostics.why.guesses.doubt import find_doubts, is_scored
from tokenglass.diagnostics.why.guesses.guess import Guess
from tokenglass.diagnostics.why.guesses.handles import jobs, precision
from tokenglass.diagnostics.why.guesses.scores import ScoredToken, recorded_tokens
from tokenglass.engine import Backend, InputError, Listener, Request
from tokenglass.engine.errors import ContextFull


class CannotTell(Exception):
    """There are no probabilities for the reply's words. The message says what is missing."""


class LocalModel(NamedTuple):
    """A local engine, and a request that gives it the prompt and the settings of the reply."""

    engine: Backend
    request: Request


def examine(
    recording: Recording,
    listener: Listener,
    *,
    local: LocalModel | None,
    reference: str | None = None,
    original: str | None = None,
) -> list[Guess]:
    """The few words that the model was least sure of, in the reply's order. Raises CannotTell or Interrupted.

    `reference` is a GGUF of the same model at higher precision. Without one, the checkpoint `original` serves.
    """
    passage = Passage.of(recording)
    tokens = recorded_tokens(recording)
    if not local:
        if reference:
            raise InputError("--reference needs the server's own file too: give that with -m")
        return _from_recorded_scores(passage, tokens, lacking="there is no model file to score it with: give -m")

    engine, request = local
    if reference:
        engine.call(precision.check_reference, request.settings, reference, listener=listener)
    try:
        guesses = engine.call(jobs.find_guesses, request, passage, tokens, reference, original, listener=listener)
    except ContextFull as error:
        return _from_recorded_scores(passage, tokens, lacking=f"it cannot be scored here: {error}")
    if guesses is None:
        lacking = "it cannot be scored here without its images, or the markers of its reasoning"
        return _from_recorded_scores(passage, tokens, lacking)
    return guesses


def _from_recorded_scores(passage: Passage, tokens: list[ScoredToken], lacking: str) -> list[Guess]:
    """The guesses without draws, and with only the first token of each rival."""
    has_scores = any(token.logprob is not None for token in tokens)
    guesses = [doubt.guess() for doubt in find_doubts(passage, tokens, _no_known_name)]
    all_claims_scored = all(is_scored(claim, tokens) for claim in find_claims(passage, _no_known_name))
    if not guesses and not (has_scores and all_claims_scored):
        raise CannotTell(f"the reply came without probabilities for its words, and {lacking}")
    return guesses


def _no_known_name(word: str) -> bool:
    """Without a vocabulary, nothing tells a name from another word that opens a sentence."""
    return False
