"""Whether a short reply is broken.

The doctor and the benchmarks ask for a few dozen tokens, which is too little for the scanner to be sure of a loop. They
know that their prompt did not ask for repetition, so less evidence is enough here than in a user's chat.
"""

import re
from collections.abc import Sequence

from tokenglass.diagnostics.detectors.scanner import scan_stream
from tokenglass.engine.events import Token

_FIVE_COPIES = re.compile(r"(.{1,40}?)\1{4,}", re.DOTALL)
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
    if is_stuck(tokens) or _is_mostly_a_loop(text):
        return True
    return any(finding.kind in ("repetition", "gibberish") for finding in scan_stream(text))


def is_stuck(tokens: Sequence[Token]) -> bool:
    """Whether a reply is one token throughout, as logits that are all NaN give, or ends in a long run of one or two.

    This is the part of `is_broken` that also holds for text forced past its end token, which repeats whole phrases
    even when all is well.
    """
    tail = tokens[-_STUCK_TAIL_TOKENS:]
    distinct = len({token.text for token in tail})
    if len(tail) == _STUCK_TAIL_TOKENS:
        return distinct <= _MAX_DISTINCT_IN_TAIL
    return len(tail) >= _MIN_IDENTICAL_TOKENS and distinct == 1


def _is_mostly_a_loop(text: str) -> bool:
    """Whether copies of one short unit, back to back, make up at least half of the text's start."""
    searched = text[:_SEARCHED_CHARACTERS]
    longest_loop = max((len(loop[0]) for loop in _FIVE_COPIES.finditer(searched)), default=0)
    return longest_loop >= max(_MIN_LOOP_CHARACTERS, len(searched) / 2)
