"""The proxy's copy of one exchange."""

from dataclasses import dataclass, field
from datetime import datetime
from time import perf_counter


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass
class Capture:
    """The bytes of a request and its response, as they passed. The copy is given up if either outgrows `limit`."""

    path: str
    headers: list[tuple[str, str]]  # never recorded; they and the query tell which secrets to mask
    query: list[tuple[str, str]]
    limit: int  # the most bytes to copy in each direction
    number: int = 0  # counts the exchanges in a known API, from 1
    given_up: bool = False
    request: bytearray = field(default_factory=bytearray)
    is_sent: bool = False  # all of the request has come
    reads: list[tuple[bytes, float]] = field(default_factory=list)  # of the response, each with its time
    response_size: int = 0
    status: int = 0  # 0 until a response comes
    encoding: str = ""  # the response's Content-Encoding
    error: str | None = None  # how the connection to the server failed
    hung_up: bool = False  # the client did
    began: str = field(default_factory=_now)
    clock: float = field(default_factory=perf_counter)  # when it began
    total_ms: float | None = None  # once it is over

    @property
    def elapsed_ms(self) -> float:
        return round((perf_counter() - self.clock) * 1000, 3)

    @property
    def size(self) -> int:
        return len(self.request) + self.response_size

    def add_request_bytes(self, data: bytes) -> None:
        self._give_up_if_over(len(self.request) + len(data))
        if not self.given_up:
            self.request += data

    def add_response_bytes(self, data: bytes) -> None:
        self._give_up_if_over(self.response_size + len(data))
        if not self.given_up:
            self.response_size += len(data)
            self.reads.append((data, self.elapsed_ms))

    def _give_up_if_over(self, size: int) -> None:
        if size > self.limit:
            self.given_up = True
            self.request.clear()
            self.reads.clear()
