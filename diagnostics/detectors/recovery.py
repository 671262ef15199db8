"""Maps leaked tokenizer markers back to the text they stand for."""

import re

from tokenglass.diagnostics.detectors.encoding.marker_leak import BYTE_TOKEN, MAPPED_CHARACTER
from tokenglass.diagnostics.detectors.scanner import scan_text

# GPT-2 keeps the printable Latin-1 bytes as they are and moves the others, in order, to U+0100 and up.
_MOVED = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_BYTE = {0x100 + index: byte for index, byte in enumerate(_MOVED)}
# The other moved control bytes are left alone: they never occur in replies, and their letters (ā, č, ę) do.
_MARKER = re.compile(f"(?:{BYTE_TOKEN})+|{MAPPED_CHARACTER}|čĊ|[ĠĊĉ▁]")


def recover_markers(text: str) -> str:
    """The text with markers mapped back on each line that leaks them. Bytes that make no character stay as they are."""
    parts, done = [], 0
    for finding in scan_text(text):
        if finding.kind == "marker_leak" and finding.end > done:
            start = max(done, text.rfind("\n", 0, finding.start) + 1)
            end = text.find("\n", finding.end)
            end = len(text) if end < 0 else end
            parts += [text[done:start], _MARKER.sub(_unmap, text[start:end])]
            done = end
    recovered = "".join(parts) + text[done:]
    # SentencePiece puts a space before the first word, and takes it off again when it decodes.
    return recovered.removeprefix(" ") if text.startswith("▁") else recovered


def _unmap(match: re.Match[str]) -> str:
    marker = match[0]
    if marker == "▁":
        return " "
    if marker[0] == "<":
        text = bytes.fromhex(marker.replace("<0x", "").replace(">", "")).decode(errors="surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) & 0xFF:02X}>", text)
    try:
        return marker.translate(_TO_BYTE).encode("latin-1").decode()
    except UnicodeDecodeError:
        return marker
