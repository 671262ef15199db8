"""An exchange that the server has not finished."""

from concurrent.futures import Future
from dataclasses import dataclass

from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.credentials import credentials_of
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.engine.remote import wire
from tokenglass.engine.remote.apis import api_at
from tokenglass.engine.remote.secret import masked, without_start_of

_KEPT_CHARACTERS = 2000
_MOST_READS_AT_ONCE = 200  # the proxy shares this process, and must not wait for long


@dataclass
class UnderWay:
    """Follows a capture from another thread than the proxy's. `request` is what the recorder makes of its request."""

    capture: Capture
    request: Future[ExchangeSummary | None] | None = None
    _text: str = ""
    _reads_taken: int = 0
    _unfinished_line: bytes = b""

    @property
    def age_ms(self) -> float:
        return self.capture.total_ms or self.capture.elapsed_ms

    @property
    def summary(self) -> ExchangeSummary:
        """As much as is known before the reply."""
        if self.request and self.request.done() and not self.request.exception():
            described = self.request.result()
            if described:
                return described
        return ExchangeSummary(self.capture.began, self.capture.path, None, number=self.capture.number)

    def text(self) -> str:
        """The end of what the model has written so far, with its reasoning and its calls."""
        api = api_at(self.capture.path)
        assert api, "only an exchange in a known API is followed"
        reads = self.capture.reads[self._reads_taken :]
        self._reads_taken += len(reads)
        data = self._unfinished_line + b"".join(piece for piece, _ in reads[-_MOST_READS_AT_ONCE:])
        *lines, self._unfinished_line = data.split(b"\n")
        for line in lines:
            record = wire.json_or_none(line.removeprefix(b"data:"))
            if isinstance(record, dict):
                self._text += api.text_in(record)
        keys = credentials_of(self.capture)
        for key in keys:
            self._text = masked(self._text, key)
        self._text = self._text[-_KEPT_CHARACTERS:]
        return without_start_of(keys, self._text).encode(errors="replace").decode()
