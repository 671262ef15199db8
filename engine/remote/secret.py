"""Keys, and keeping them out of everything that comes back or is recorded."""

import json
import os
import re
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.events import Token

MASK = "[key]"
SHORTEST = 8  # characters in a key that is worth guarding
_WORD = re.compile(r"[A-Za-z][a-z]{,14}|[A-Z]{,15}|0?1234567890?|12345678")
# What the placeholders in servers' and clients' manuals are made of, such as lm-studio and sk-no-key-required.
_FILLERS = {"sk", "no", "not", "key", "api", "token", "needed", "required", "used", "your", "my", "here", "any"}
_FILLERS |= {"dummy", "fake", "test", "empty", "none", "placeholder", "local", "lm", "studio", "llama", "cpp", "server"}
_FILLERS |= {"model", "open", "webui", "ollama", "openai"}
_AS_CREDENTIAL = r"""(?i:bearer |(?:key|token|secret|password)(?: provided)?\\?["']? ?[:=] ?\\?["']?)"""
_ABOUT_KEYS = re.compile(r"key|bearer|auth|credential|password|(?:invalid|bad|wrong) token", re.IGNORECASE)


def is_placeholder(key: str) -> bool:
    """Whether ordinary text may hold this key by chance, as with the `anything` that a server without keys is sent."""
    return len(key) < SHORTEST or bool(_WORD.fullmatch(key)) or set(re.split("[-_. ]", key.lower())) <= _FILLERS


def masked(text: str, key: str) -> str:
    """Without the key, also as JSON or Python would quote it. A placeholder goes only where it stands as a key."""
    if not key:
        return text
    if is_placeholder(key):
        if key not in text:  # far quicker than the pattern, on a long request
            return text
        return re.sub(rf"({_AS_CREDENTIAL}){re.escape(key)}(?![\w-])", rf"\1{MASK}", text)
    quoted = json.dumps(key)[1:-1]
    for form in (quoted.replace("/", "\\/"), quoted, repr(key)[1:-1], key):
        text = text.replace(form, MASK)
    return text


def masked_error(message: str, key: str) -> str:
    """`masked`, and an error about keys also loses a placeholder wherever that is a whole word."""
    if key and is_placeholder(key) and _ABOUT_KEYS.search(message):
        return re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", MASK, message)
    return masked(message, key)


class Secret:
    def __init__(self, variable: str, key: str | None = None) -> None:
        self.variable, self._key = variable, os.environ.get(variable, "").strip() if key is None else key
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"the key in ${variable} has characters that an HTTP header cannot carry")
        self._guarded = "" if is_placeholder(self._key) else self._key

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def mask(self, message: str) -> str:
        return masked_error(message, self._key)

    def mask_values(self, record: dict[str, Any]) -> dict[str, Any]:
        """A JSON object hook."""
        if not self._guarded:
            return record
        return {k: v.replace(self._guarded, MASK) if isinstance(v, str) else v for k, v in record.items()}

    def release(self, waiting: list[Token]) -> list[Token]:
        """Take from `waiting` the chunks that cannot be part of a key spelt over several of them."""
        key, text = self._guarded, "".join(token.text for token in waiting)
        if key and key in text:
            text = text.replace(key, MASK)
            waiting[:] = [Token(None, None, text.encode().hex(), text, waiting[-1].time)]
        unsure = next((size for size in range(min(len(key) - 1, len(text)), 0, -1) if text.endswith(key[:size])), 0)
        count = len(waiting)
        while unsure > 0:
            count -= 1
            unsure -= len(waiting[count].text)
        released, waiting[:] = waiting[:count], waiting[count:]
        return released
