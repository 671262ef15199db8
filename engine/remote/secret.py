"""The endpoint's key, and keeping it out of everything that comes back."""

import json
import os
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.events import Token

MASK = "[key]"
SHORTEST = 8  # a shorter key is a placeholder such as "ollama", and masking that would damage replies


class Secret:
    def __init__(self, variable: str, key: str | None = None) -> None:
        self.variable, self._key = variable, os.environ.get(variable, "").strip() if key is None else key
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"the key in ${variable} has characters that an HTTP header cannot carry")
        self._guarded = self._key if len(self._key) >= SHORTEST else ""

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def mask(self, message: str) -> str:
        """For errors, where the key may also be quoted as JSON or Python would quote it."""
        quoted = json.dumps(self._key)[1:-1]
        for form in (quoted.replace("/", "\\/"), quoted, repr(self._key)[1:-1], self._key) if self._key else ():
            message = message.replace(form, MASK)
        return message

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
