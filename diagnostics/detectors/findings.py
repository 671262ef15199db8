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
    "tool_call_leak",
    "bad_tool_call",
    "reasoning_leak",
    "schema_violation",
    "empty_reply",
    "truncated_prompt",
]
STRUCTURAL = ("tool_call_leak", "bad_tool_call", "reasoning_leak", "schema_violation", "empty_reply")


@dataclass
class Finding:
    """A fault at characters `start` to `end` of a reply: what was seen, its likely cause and the next step."""

    kind: Kind
    start: int
    end: int
    message: str
    cause: str
    advice: str
