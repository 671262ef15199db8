"""From token bytes to text, exactly: a UTF-8 buffer, then a buffer for stop strings."""

import codecs
from collections.abc import Sequence


class StreamDecoder:
    """Joined, its output equals decoding all the bytes at once and cutting at the first stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stops = stops
        self.pending = b""  # the start of a character
        self.held = ""  # the start of a stop string
        self.invalid = False  # whether the last push met bytes that are not UTF-8
        self.stopped = False

    def push(self, data: bytes, *, final: bool = False) -> str:
        """The text that these bytes release."""
        if self.stopped:
            return ""
        data = self.pending + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self.pending = data[used:]
        self.invalid = "\ufffd" in text and text.encode() != data[:used]
        text, self.held = self.held + text, ""
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.pending = True, b""
            return text[: min(found)]
        if self.stops and not final:
            first = max(0, len(text) - max(map(len, self.stops)) + 1)
            for at in range(first, len(text)):
                if any(stop.startswith(text[at:]) for stop in self.stops):
                    text, self.held = text[:at], text[at:]
                    break
        return text

    def flush(self) -> str:
        """Whatever still waits. An unfinished character becomes one U+FFFD."""
        return self.push(b"", final=True)
