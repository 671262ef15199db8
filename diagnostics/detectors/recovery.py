"""Maps leaked tokenizer markers back to the text they stand for."""

import re

from tokenglass.diagnostics.detectors.encoding.marker_leak import BYTE_TOKEN, MAPPED_CHARACTER
from tokenglass.diagnostics.detectors.scanner import scan_text

# GPT-2 keeps the printable Latin-1 bytes as they are and moves the others, in order, to U+0100 and up.
_MOVED_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_BYTE = {0x100 + index: byte for index, byte in enumerate(_MOVED_BYTES)}
# Of the moved control bytes, only CRLF, space, newline and tab are mapped back. The others never occur in replies, and
# their letters (ā, č, ę) do.
_MARKER = re.compile(f"(?:{BYTE_TOKEN})+|{MAPPED_CHARACTER}|čĊ|[ĠĊĉ▁]")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # as "surrogateescape" leaves a byte that is not UTF-8


def recover_markers(text: str) -> str:
    """The text with markers mapped back on each line that leaks them. Bytes that make no character stay as they are."""
    parts = []
    position = 0
    for finding in scan_text(text):
        if finding.kind != "marker_leak" or finding.end <= position:
            continue
        start = max(position, text.rfind("\n", 0, finding.start) + 1)
        end = text.find("\n", finding.end)
        if end < 0:
            end = len(text)
        parts.append(text[position:start])
        parts.append(_MARKER.sub(_decode_marker, text[start:end]))
        position = end
    recovered = "".join(parts) + text[position:]
    if text.startswith("▁"):  # SentencePiece puts a space before the first word, and takes it off when it decodes
        return recovered.removeprefix(" ")
    return recovered


def _decode_marker(match: re.Match[str]) -> str:
    marker = match[0]
    if marker == "▁":
        return " "
    if marker.startswith("<"):
        return _decode_byte_tokens(marker)
    try:
        return marker.translate(_TO_BYTE).encode("latin-1").decode()
    except UnicodeDecodeError:
        return marker


def _decode_byte_tokens(tokens: str) -> str:
    """Decode a run such as <0xC3><0xA9>. A byte that is part of no character is spelt as a token again."""
    data = bytes.fromhex(tokens.replace("<0x", "").replace(">", ""))
    text = data.decode(errors="surrogateescape")
    return _ESCAPED_BYTE.sub(lambda escaped: f"<0x{ord(escaped[0]) & 0xFF:02X}>", text)
