"""What a detector reports."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "repetition",
    "marker_leak",
    "replacement_char",
    "mojibake",
    "special_token_leak",
    "missing_spaces",
    "gibberish",
    "non_finite",
    "stale_input",
]


@dataclass
class Finding:
    """A fault at characters `start` to `end` of a reply: what was seen, its likely cause and the next step."""

    kind: Kind
    start: int
    end: int
    message: str
    cause: str
    advice: str
