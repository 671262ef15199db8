"""The reply inside a server's saved JSON response. As raw text it would pass for a quotation."""

import json
from contextlib import suppress
from functools import reduce
from operator import getitem

_PLACES = (  # OpenAI's chat and completions, Ollama's chat and generate, llama-server's own
    ("choices", 0, "message", "content"),
    ("choices", 0, "text"),
    ("message", "content"),
    ("response",),
    ("content",),
)


def saved_reply(text: str) -> str | None:
    try:
        response = json.loads(text)
    except (ValueError, RecursionError):
        return None
    for place in _PLACES:
        with suppress(LookupError, TypeError):
            if isinstance(reply := reduce(getitem, place, response), str):
                return reply
    return None
