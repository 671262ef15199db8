"""Whether a server read less than it was sent. Without its tokenizer, only a bound on the tokens can be known."""

import re
import unicodedata
from collections.abc import Sequence

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.engine import Message
from tokenglass.engine.text.parser import split

# No tokenizer in use spells two of these as one token: a word, three digits, or four characters of an unspaced script.
_PIECE = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,4}|\d{1,3}|[^\W\d](?:[^\W\d]|['’.-](?=\w)){0,23}")
_SLACK, _FEWEST = 0.85, 64
_CAUSE = "The prompt does not fit the server's context, and the server cut it instead of refusing it."
_ADVICE = "Raise its context (for Ollama: -c, num_ctx or OLLAMA_CONTEXT_LENGTH), or shorten the conversation."


def least_tokens(messages: Sequence[Message]) -> int:
    """Reasoning, calls and tools are left out, since a template may rightly drop them."""
    text = "\n".join(split(message.parts).answer for message in messages)
    inner = {
        ord(char): None for char in {*text} if unicodedata.category(char) in ("Mn", "Mc", "Cf")
    }  # as in Hindi words
    return len(_PIECE.findall(text.translate(inner)))


def truncated(
    messages: Sequence[Message], read: int | None, context: int | None, unread: str | None = None
) -> list[Finding]:
    """`read` is the server's own count, cached tokens included. `unread` is other evidence."""
    least = least_tokens(messages) if read else 0
    if read and least >= _FEWEST and read < _SLACK * least:
        unread = f"The server read {read:,} tokens of a prompt that has at least {round(_SLACK * least):,}"
    elif read and read == context:  # a server that refuses would refuse this too, as it leaves no room for a reply
        unread = f"The server read {read:,} tokens, which is exactly its context"
    return [Finding("truncated_prompt", 0, 0, f"{unread}.", _CAUSE, _ADVICE)] if unread else []
