"""Keys, and keeping them out of everything that comes back or is recorded."""

import json
import os
import re
from dataclasses import replace
from typing import Any

from tokenglass.configs import InputError
from tokenglass.engine.events import Call, Token

CallPiece = tuple[Token, Call]  # the token has the bytes of the piece

MASK = "[key]"
SHORTEST = 8  # characters in a key that is worth guarding

_ORDINARY_WORD = re.compile(
    r"""
      [A-Za-z][a-z]{,14}        # a word
    | [A-Z]{,15}                # a word in capitals
    | 0?1234567890? | 12345678  # the digits in order
    """,
    re.VERBOSE,
)
# What the placeholders in servers' and clients' manuals are made of, such as lm-studio and sk-no-key-required.
_PLACEHOLDER_WORDS = {
    *("sk", "no", "not", "key", "api", "token", "needed", "required", "used", "your", "my", "here", "any"),
    *("dummy", "fake", "test", "empty", "none", "placeholder", "local", "model", "server"),
    *("lm", "studio", "llama", "cpp", "open", "webui", "ollama", "openai"),
}
_MAYBE_QUOTE = r"""\\?["']?"""  # perhaps escaped, as in JSON inside JSON
_KEY_LABEL = rf"(?:key|token|secret|password)(?: provided)?{_MAYBE_QUOTE} ?[:=] ?{_MAYBE_QUOTE}"
_BEFORE_A_KEY = rf"(?i:bearer |{_KEY_LABEL})"
_ABOUT_KEYS = re.compile(r"key|bearer|auth|credential|password|(?:invalid|bad|wrong) token", re.IGNORECASE)


def is_placeholder(key: str) -> bool:
    """Whether ordinary text may hold this key by chance, as with the `anything` that a server without keys is sent."""
    if len(key) < SHORTEST or _ORDINARY_WORD.fullmatch(key):
        return True
    return _PLACEHOLDER_WORDS.issuperset(re.split("[-_. ]", key.lower()))


def masked(text: str, key: str) -> str:
    """The text without the key, also as JSON or Python would quote it. A placeholder goes only where it is labelled."""
    if not key:
        return text
    if is_placeholder(key):
        if key not in text:  # far quicker than the pattern, on a long request
            return text
        return re.sub(rf"({_BEFORE_A_KEY}){re.escape(key)}(?![\w-])", rf"\1{MASK}", text)
    in_json = json.dumps(key)[1:-1]
    in_python = repr(key)[1:-1]
    for spelling in (in_json.replace("/", "\\/"), in_json, in_python, key):
        text = text.replace(spelling, MASK)
    return text


def masked_error(message: str, key: str) -> str:
    """An error message without the key. One about keys also loses a placeholder wherever that is a whole word."""
    if key and is_placeholder(key) and _ABOUT_KEYS.search(message):
        return re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", MASK, message)
    return masked(message, key)


class Secret:
    """The key for one server: the value of the environment variable `variable`, unless `key` is given."""

    def __init__(self, variable: str = "", key: str | None = None) -> None:
        if key is None:
            key = os.environ.get(variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"the key in ${variable} has characters that an HTTP header cannot carry")
        self.variable = variable
        self._key = key
        self.is_guarded = not is_placeholder(key)  # whether it is kept out of replies too, and not only out of errors

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def mask(self, message: str) -> str:
        """An error message without the key."""
        return masked_error(message, self._key)

    def mask_bytes(self, data: bytes) -> bytes:
        """A response without the key."""
        return masked(data.decode("latin-1"), self._key).encode("latin-1") if self.is_guarded else data

    def is_in(self, text: str) -> bool:
        return self.is_guarded and self._key in text

    def mask_values(self, record: dict[str, Any]) -> dict[str, Any]:
        """A JSON object without the key in its texts. It suits `json.loads` as an object hook."""
        if not self.is_guarded:
            return record
        return {
            name: value.replace(self._key, MASK) if isinstance(value, str) else value for name, value in record.items()
        }

    def release(self, held: list[Token]) -> list[Token]:
        """Take from `held`, and return, the tokens that cannot be part of a key that is spelt over several of them.

        Tokens that do spell the key become one, with the mask in its place.
        """
        count = len(held)
        if self.is_guarded:
            text = "".join(token.text for token in held)
            if self._key in text:
                text = text.replace(self._key, MASK)
                held[:] = [Token(id=None, piece=None, raw=text.encode().hex(), text=text, time=held[-1].time)]
            count = _tokens_before_tail(held, _started_length(self._key, text))
        released = held[:count]
        del held[:count]
        return released

    def release_calls(self, held: list[CallPiece]) -> list[CallPiece]:
        """The same for the pieces of calls. They all wait while their arguments end as the key begins."""
        arguments = "".join(call.arguments for _, call in held)
        if self.is_in(arguments):
            held[:] = _masked_pieces(held, self._key)
            arguments = "".join(call.arguments for _, call in held)
        if self.is_guarded and _started_length(self._key, arguments):
            return []
        released = held.copy()
        held.clear()
        return released


def _masked_pieces(pieces: list[CallPiece], key: str) -> list[CallPiece]:
    """One piece for each call, without the key."""
    joined: dict[int, CallPiece] = {}
    for token, call in pieces:
        first_token, so_far = joined.get(call.index, (token, replace(call, name="", arguments="")))
        joined[call.index] = (
            first_token,
            replace(so_far, name=so_far.name + call.name, arguments=so_far.arguments + call.arguments),
        )
    masked_pieces = []
    for token, call in joined.values():
        call.arguments = call.arguments.replace(key, MASK)
        spelling = call.name + call.arguments
        masked_pieces.append((replace(token, piece=spelling, raw=spelling.encode().hex()), call))
    return masked_pieces


def without_start_of(keys: list[str], text: str) -> str:
    """A text that is still growing, without an ending that may yet become one of these keys."""
    held = max((_started_length(key, text) for key in keys if not is_placeholder(key)), default=0)
    return text[: len(text) - held]


def _started_length(key: str, text: str) -> int:
    """The length of the longest start of the key that the text ends with."""
    longest = min(len(key) - 1, len(text))
    for length in range(longest, 0, -1):
        if text.endswith(key[:length]):
            return length
    return 0


def _tokens_before_tail(tokens: list[Token], tail_length: int) -> int:
    """How many of the tokens lie wholly before the last `tail_length` characters of their text."""
    count = len(tokens)
    while tail_length > 0:
        count -= 1
        tail_length -= len(tokens[count].text)
    return count
