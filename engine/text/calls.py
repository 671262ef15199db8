"""A tool call, as a part of a message. `call_parser.py` finds them in a reply."""

import hashlib
from dataclasses import dataclass
from typing import Any

from tokenglass.engine.text.literals import parse_json

SHORT_ID_LENGTH = 9  # Mistral's templates take no other
SHORT_ID_PATTERN = f"[a-zA-Z0-9]{{{SHORT_ID_LENGTH}}}"


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run one tool."""

    name: str
    arguments: str  # JSON, unless the model wrote something else
    id: str = ""
    text: str = ""  # the call as it was written, with its markers; empty if it came in a field of its own
    closed: bool = True  # False if the reply ends inside the call

    def __str__(self) -> str:
        return self.text

    def as_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    @property
    def values(self) -> dict[str, Any] | None:
        """The parsed arguments, or None if they are not a JSON object."""
        try:
            values = parse_json(self.arguments or "{}")
        except ValueError:
            return None
        return values if isinstance(values, dict) else None


def short_id(seed: object) -> str:
    """An id for a call, of nine letters and digits. The same seed gives the same id."""
    return hashlib.sha256(repr(seed).encode()).hexdigest()[:SHORT_ID_LENGTH]
