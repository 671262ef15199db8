"""The copy of one exchange, and the line that sums it up once it is recorded."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass
class Capture:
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
