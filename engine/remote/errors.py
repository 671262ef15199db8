"""A server's failures, each as one line."""

import re
from typing import Any

from tokenglass.configs import EngineError

_TOO_LONG = re.compile(
    r"too (?:long|large|many tokens)|more tokens than|(?:context|batch)[ _](?:size|length|window|limit)"
    r"|exceed.{0,40}(?:context|length|tokens)|max(?:imum)?[ _](?:model|sequence|input)[ _]len"
    r"|(?:less|fewer) than \d+ tok",
    re.IGNORECASE,
)


class Unreachable(EngineError):
    """No connection could be made."""


class Refused(EngineError):
    """The server answered with an error. `status` is 200 for one inside a reply, and `detail` is its own words."""

    def __init__(self, message: str, status: int = 200, detail: str = "") -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


class TooLong(Refused):
    """The server says that the input does not fit."""


def words(body: Any) -> str:
    """The message in any of the servers' error shapes."""
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return " ".join(str(body).encode(errors="replace").decode().split())


def refusal(status: int, detail: str, hint: str = "") -> Refused:
    lead = "the server reported an error" if status == 200 else f"the server answered {status}"
    message = lead + (f": {detail[:300]}" if detail else "") + (f" ({hint})" if hint else "")
    too_long = status == 413 or (status not in (401, 403, 429, 503) and _TOO_LONG.search(detail))
    return (TooLong if too_long else Refused)(message, status, detail)


def stalled(seconds: float, what: str = "nothing") -> EngineError:
    return EngineError(f"the server stalled: {what} came for {seconds:g} s (--timeout)")
