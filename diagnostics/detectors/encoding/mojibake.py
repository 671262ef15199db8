"""UTF-8 that was read in another encoding."""

import re
from collections.abc import Iterator
from functools import cache

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, excerpt, topic

_CODECS = {"cp1252": "Windows-1252 or Latin-1", "cp437": "code page 437", "mac_roman": "Mac"}
_CODECS |= {"cp1251": "Windows-1251", "cp1250": "Windows-1250"}
_TOPIC = topic(r"utf-?8|mojibake|encod(?:ing|ed)|latin-?1|1252|8859|charset|garbled|文字化け|乱码|кодировк|codifica")
_PAIR = re.compile(r"[\x80-\u25ff]{2}")
_COMMON = re.compile("[\xa0-\u017f\u2010-\u27bf\ufeff\U0001f300-\U0001faff]")
_DRAWING = re.compile("[\u2500-\u259f]+")
_DOUBLE_BYTE = {"gb18030": "GBK", "cp932": "Shift JIS"}
_HAN = re.compile("[\u3000-\u9fff\ue000-\uf8ff\uff00-\uffef][^\0-\x20]{7,80}")
_EAST_ASIAN = re.compile("[\u3000-\u30ff\u4e00-\u9fff\uff01-\uff1f]{3,}")
_CLOSERS = "\xa0’”“‘»«›…–—™®"


@cache
def _misreading(codec: str) -> tuple[re.Pattern[str], dict[int, int]]:
    """A pattern for UTF-8 as `codec` shows it, and the way back to its bytes."""
    to_byte = {ord(bytes([byte]).decode(codec, "ignore") or chr(byte)): byte for byte in range(0x80, 0x100)}
    if codec == "cp1252":
        to_byte |= {byte: byte for byte in range(0x80, 0xA0)}
    tail, two, three, four = (
        "[" + "".join(chr(code) for code, byte in to_byte.items() if low <= byte <= high) + "]"
        for low, high in ((0x80, 0xBF), (0xC2, 0xDF), (0xE0, 0xEF), (0xF0, 0xF4))
    )
    return re.compile(f"(?:{two}{tail}|{three}{tail}{{2}}|{four}{tail}{{3}})+"), to_byte


class Mojibake(Detector):
    kind = "mojibake"
    cause = "UTF-8 bytes were decoded in another encoding, between the model and the screen or in the prompt."
    advice = "Set UTF-8 wherever the text is read: the HTTP client, the file, or the console (chcp 65001)."
    explained_by = ("marker_leak",)

    def scan(self, window: Window) -> Iterator[Hit]:
        if not window.text.isascii():
            for hit in (*self._one_byte(window), *self._two_bytes(window)):
                if not window.quoted(hit.start) and not window.discusses(_TOPIC):
                    yield hit

    def _two_bytes(self, window: Window) -> Iterator[Hit]:
        """Such a misreading drops bytes, so it is enough that much of the text is UTF-8 of Chinese or Japanese."""
        for match in window.matches(_HAN):
            for codec, name in _DOUBLE_BYTE.items():
                meant = "".join(_EAST_ASIAN.findall(match[0].encode(codec, "replace").decode(errors="replace")))
                if len(meant) >= max(5, len(match[0]) / 4):
                    yield Hit(*match.span(), f"{excerpt(match[0])} holds {excerpt(meant)} in UTF-8, read as {name}.")

    def _one_byte(self, window: Window) -> Iterator[Hit]:
        if not _PAIR.search(window.text, window.lo, window.hi + 1):
            return
        agreed = False
        for codec, name in _CODECS.items():
            pattern, to_byte = _misreading(codec)
            for match in window.matches(pattern):
                start, end = match.span()
                meant = match[0].translate(to_byte).encode("latin-1").decode(errors="ignore")
                if not _plausible(match, meant):
                    continue
                punctuation = meant in "‘’“”–—…•"  # three bytes that never meet by chance, which ftfy lacks for DOS
                if agreed := agreed or punctuation or _ftfy_agrees(window.text[max(0, start - 8) : end + 8]):
                    yield Hit(start, end, f"{excerpt(match[0])} is {excerpt(meant)} in UTF-8, read as {name}.")


def _plausible(match: re.Match[str], meant: str) -> bool:
    """Healthy text is valid UTF-8 by chance here and there, as in ─┐ or IRMÃ”, but seldom of anything likely."""
    seen, before = match[0], match.string[match.start() - 1 : match.start()]
    if _DRAWING.fullmatch(seen):
        return len(set(meant)) >= 5 and all("а" <= letter <= "я" for letter in meant.lower())
    if len(meant) >= 3 or (len(meant) == 2 and len(seen) >= 6):
        return True
    if len(seen) == 2 and seen[1] in _CLOSERS and before.isupper():
        return False
    return _COMMON.match(meant) is not None and not (len(seen) == 2 and "\u0400" <= seen[0] <= "\u04ff")


def _ftfy_agrees(text: str) -> bool:
    from ftfy.badness import is_bad  # Imported here because it would slow every start-up.

    return is_bad(text)
