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

        text = self.held + text
        self.held = ""
        stop_positions = [text.find(stop) for stop in self.stops if stop in text]
        if stop_positions:
            self.stopped = True
            self.pending = b""
            return text[: min(stop_positions)]
        if self.stops and not final:
            first = max(0, len(text) - max(map(len, self.stops)) + 1)
            for at in range(first, len(text)):
                if any(stop.startswith(text[at:]) for stop in self.stops):
                    self.held = text[at:]
                    return text[:at]
        return text

    def flush(self) -> str:
        """Whatever still waits. An unfinished character becomes one U+FFFD."""
        return self.push(b"", final=True)
