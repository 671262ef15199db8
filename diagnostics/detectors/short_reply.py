"""Whether a short reply is broken.

The doctor asks for a few dozen tokens, which is too little for the scanner to be sure of a loop. It knows that its
prompt did not ask for repetition, so `is_broken` needs less evidence than a user's chat does. A benchmark needs more
than a chat: `is_garbage` must not blame a configuration for what a weak model writes on all of them.
"""

import re
from collections.abc import Sequence

from tokenglass.diagnostics.detectors.findings import KINDS
from tokenglass.diagnostics.detectors.scanner import scan_stream
from tokenglass.engine.events import Token

_FIVE_COPIES = re.compile(r"(.{1,40}?)\1{4,}", re.DOTALL)
_RULE_LINE = re.compile(r"^[-=_*─|:+ ]+$", re.MULTILINE)  # under a heading, across a page or in a table
_SEARCHED_CHARACTERS = 2000
_MIN_LOOP_CHARACTERS = 16

_MIN_IDENTICAL_TOKENS = 8
_STUCK_TAIL_TOKENS = 24
_MAX_DISTINCT_IN_TAIL = 2


def is_broken(text: str, tokens: Sequence[Token]) -> bool:
    """Whether a reply is a loop or gibberish.

    An empty reply is not broken, since a model may end its turn at once. Nor is a wrong or an unlikely one: only the
    caller knows what its prompt and its sampler should give.
    """
    if _is_one_token_throughout(tokens) or _is_mostly_a_loop(text):
        return True
    return any(KINDS[finding.kind].breaks_short_reply for finding in scan_stream(text))


def is_garbage(kind: str, tokens: Sequence[Token], *, forced: bool) -> bool:
    """Whether a finding of this kind makes a reply's speed meaningless. A `forced` reply ran past its end token."""
    if kind == "repetition":  # a weak model repeats phrases on any configuration
        return is_stuck(tokens)
    if forced and KINDS[kind].excused_past_eos:
        return False
    return KINDS[kind].spoils_benchmark


def is_stuck(tokens: Sequence[Token]) -> bool:
    """Whether a reply ends in a long run of one or two tokens.

    This grades a loop that the scanner has found: a weak model repeats phrases, where a broken runtime sticks. Alone it
    proves nothing, since the zeros of a large number look the same.
    """
    tail = _spellings(tokens)[-_STUCK_TAIL_TOKENS:]
    return len(tail) == _STUCK_TAIL_TOKENS and len(set(tail)) <= _MAX_DISTINCT_IN_TAIL


def _spellings(tokens: Sequence[Token]) -> list[str]:
    """Each token's text, or else its bytes, as in a streamed tool call. A server's empty piece is no token."""
    return [token.text or token.raw for token in tokens if token.text or token.raw or token.id is not None]


def _is_one_token_throughout(tokens: Sequence[Token]) -> bool:
    """Whether a reply looks as if its logits were all NaN, from which a server draws one and the same token."""
    spellings = _spellings(tokens)
    return len(spellings) >= _MIN_IDENTICAL_TOKENS and len(set(spellings)) == 1


def _is_mostly_a_loop(text: str) -> bool:
    """Whether copies of one short unit, back to back, make up at least half of the text's start."""
    searched = text[:_SEARCHED_CHARACTERS]
    loops = list(_FIVE_COPIES.finditer(searched))
    has_words = any(character.isalpha() for character in searched)
    if has_words:
        loops = [loop for loop in loops if not _is_layout(loop)]
    longest_loop = max((len(loop[0]) for loop in loops), default=0)
    return longest_loop >= max(_MIN_LOOP_CHARACTERS, len(searched) / 2)


def _is_layout(loop: re.Match[str]) -> bool:
    """Whether a loop is a run of spaces, or lies in a rule that has its line to itself."""
    if not loop[0].strip(" "):
        return True
    return any(rule.start() <= loop.start() and loop.end() <= rule.end() for rule in _RULE_LINE.finditer(loop.string))
