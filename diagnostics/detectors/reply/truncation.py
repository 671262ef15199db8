"""Whether a server read less than it was sent. Without its tokenizer, only a bound on the tokens can be known."""

import re
import unicodedata
from collections.abc import Sequence

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.engine import Message
from tokenglass.engine.text.parser import split

# No tokenizer in use spells two of these as one token.
_AT_LEAST_ONE_TOKEN = re.compile(
    r"""
      [\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,4}    # characters of an unspaced script
    | \d{1,3}
    | [^\W\d] (?: [^\W\d] | ['’.-](?=\w) ){0,23}        # a word
    """,
    re.VERBOSE,
)
_INSIDE_WORDS = ("Mn", "Mc", "Cf")  # Unicode's combining marks and joiners, which `re` takes for the end of a word
_TRUSTED_SHARE = 0.85  # of the bound
_MIN_JUDGED_TOKENS = 64

_CAUSE = "The prompt does not fit the server's context, and the server cut it instead of refusing it."


def least_tokens(messages: Sequence[Message]) -> int:
    """A lower bound on the tokens in these messages, for any tokenizer.

    Reasoning, calls and tools are left out, since a template may rightly drop them.
    """
    return _count_pieces("\n".join(split(message.parts).answer for message in messages))


def least_tokens_in(text: str) -> int:
    """A lower bound on the tokens in a text, with a margin for tokenizers that join words."""
    return int(_TRUSTED_SHARE * _count_pieces(text))


def _count_pieces(text: str) -> int:
    marks = {ord(character): None for character in set(text) if unicodedata.category(character) in _INSIDE_WORDS}
    return len(_AT_LEAST_ONE_TOKEN.findall(text.translate(marks)))


def truncation_findings(
    messages: Sequence[Message], tokens_read: int | None, context: int | None, other_evidence: str | None = None
) -> list[Finding]:
    """A finding if the server cut the prompt.

    `tokens_read` is the server's own count, cached tokens included. `other_evidence` of a cut is a
    sentence without its full stop.
    """
    evidence = _evidence_in_count(messages, tokens_read, context) or other_evidence
    if not evidence:
        return []
    from tokenglass.engine.remote.servers import context_advice  # slow to import, and a local reply never needs it

    advice = f"Raise its context ({context_advice()}), or shorten the conversation."
    return [Finding("truncated_prompt", 0, 0, f"{evidence}.", _CAUSE, advice)]


def _evidence_in_count(messages: Sequence[Message], tokens_read: int | None, context: int | None) -> str | None:
    """How the server's count of the prompt shows a cut, if it does."""
    if not tokens_read:
        return None
    bound = least_tokens(messages)
    trusted_bound = _TRUSTED_SHARE * bound
    if bound >= _MIN_JUDGED_TOKENS and tokens_read < trusted_bound:
        return f"The server read {tokens_read:,} tokens of a prompt that has at least {round(trusted_bound):,}"
    if tokens_read == context:  # a server that refuses would refuse this too, as it leaves no room for a reply
        return f"The server read {tokens_read:,} tokens, which is exactly its context"
    return None
