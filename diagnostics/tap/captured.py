"""The copy of one exchange, and the line that sums it up once it is recorded."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass
class Captured:
    path: str
    headers: list[tuple[str, str]]  # never recorded; they and the query tell which secrets to mask
    query: list[tuple[str, str]]
    room: int = 0  # the most bytes to copy in each direction; negative once the copy is given up
    request: bytearray = field(default_factory=bytearray)
    reads: list[tuple[bytes, float]] = field(default_factory=list)
    received: int = 0
    status: int = 0
    encoding: str = ""
    error: str | None = None
    hung_up: bool = False  # the client did
    began: str = field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="seconds"))

    def sending(self, data: bytes) -> None:
        if self._holds(len(self.request) + len(data)):
            self.request += data

    def receiving(self, data: bytes, time: float) -> None:
        if self._holds(self.received + len(data)):
            self.received += len(data)
            self.reads.append((data, time))

    def _holds(self, size: int) -> bool:
        if size > self.room:
            self.room, self.request, self.reads = -1, bytearray(), []
        return self.room >= 0


@dataclass
class Summary:
    """The fields are the keys of `tap --json`. None is not known."""

    time: str
    path: str
    status: int | None
    model: str | None = None
    trace: str | None = None
    prompt: str = ""  # the start of the last message
    finish_reason: str | None = None
    ttft_ms: float | None = None
    tokens_per_second: float | None = None
    usage: dict[str, int | None] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)
    cache_miss: str | None = None
    notices: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def outcome(self) -> str:
        return " ".join(dict.fromkeys(each["kind"] for each in self.findings)) or (
            "error" if self.error else self.finish_reason or "unrecorded"
        )
