"""The keys and cookies that came with a client's request, which must reach no trace."""

import re
from collections.abc import Callable
from typing import Any

from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.engine.remote import bodies
from tokenglass.engine.remote.secret import MASK, SHORTEST, masked

# The name of a header, a query parameter or a field that holds a secret.
_SECRET_NAME = re.compile(
    r"""
      authoriz | cookie | secret | password
    | (api|access|auth|subscription) [-_]? (key|token)
    | -(key|token)$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SIGNATURE_PARAMETERS = ("sig", "code")
_ASSIGNED_VALUE = re.compile("=([^;]+)")  # in name=value; name=value
_PREFERENCE = re.compile(r"[a-z/_ .-]{,19}")  # the value of a cookie such as theme=dark-mode
# The model reads what is under these keys, so a field there that is named like a secret stays.
_READ_BY_THE_MODEL = ("messages", "input", "contents", "parameters", "input_schema", "properties")


def credentials_of(capture: Capture) -> list[str]:
    """The keys and cookies in a request's headers and query, the longest first."""
    candidates: list[str] = []
    for name, value in capture.headers:
        if name.lower() == "cookie":
            candidates += _cookie_values(value)
        elif _SECRET_NAME.search(name):
            candidates += _header_values(value)
    candidates += [value for name, value in capture.query if _is_secret_parameter(name)]
    keys = {key for key in candidates if len(key) >= SHORTEST and key.isascii() and key.isprintable()}
    return sorted(keys, key=len, reverse=True)


def _cookie_values(header: str) -> list[str]:
    return [value.strip('"') for value in _ASSIGNED_VALUE.findall(header) if not _PREFERENCE.fullmatch(value)]


def _header_values(header: str) -> list[str]:
    """What may be the secret in a header: its last word, as after `Bearer`, and anything that it assigns."""
    last_word = header.split(" ")[-1]
    return [value.strip('"') for value in (last_word, *_ASSIGNED_VALUE.findall(header))]


def _is_secret_parameter(name: str) -> bool:
    as_header_ending = "-" + name.replace("_", "-")  # so that a bare `key` or `token` counts
    return name in _SIGNATURE_PARAMETERS or _SECRET_NAME.search(as_header_ending) is not None


def masked_bytes(data: bytes, keys: list[str], mask: Callable[[str, str], str] = masked) -> bytes:
    """The bytes with `mask` applied for each key."""
    text = data.decode("latin-1")  # every byte comes back as it was
    for key in keys:
        text = mask(text, key)
    return text.encode("latin-1")


def without_secret_fields(body: dict[str, Any]) -> dict[str, Any]:
    """A request's body with the mask in place of each field that is named like a secret."""

    def mask_if_secret(key: str, text: str) -> str:
        return MASK if _SECRET_NAME.search(key) else text

    return dict(bodies.rewritten(body, mask_if_secret, but=_READ_BY_THE_MODEL))
