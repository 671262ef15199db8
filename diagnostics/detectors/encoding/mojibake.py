"""UTF-8 that was read in another encoding."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import chain

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, character_before, excerpt, topic

_TOPIC = topic(r"utf-?8|mojibake|encod(?:ing|ed)|latin-?1|1252|8859|charset|garbled|文字化け|乱码|кодировк|codifica")

_SINGLE_BYTE_CODECS = {
    "cp1252": "Windows-1252 or Latin-1",
    "cp437": "code page 437",
    "mac_roman": "Mac",
    "cp1251": "Windows-1251",
    "cp1250": "Windows-1250",
}
_TWO_HIGH_BYTES = re.compile(r"[\x80-\u25ff]{2}")  # as any of those codecs shows them
_LIKELY_CHARACTER = re.compile("[\xa0-\u017f\u2010-\u27bf\ufeff\U0001f300-\U0001faff]")  # Latin, symbols, emoji
_BOX_DRAWING = re.compile("[\u2500-\u259f]+")
_MIN_LETTERS_IN_BOX_DRAWING = 5  # distinct ones
_AFTER_A_WORD = "\xa0’”“‘»«›…–—™®"
_CERTAIN_PUNCTUATION = "‘’“”–—…•"  # three bytes that never meet by chance, which ftfy lacks for DOS
_FTFY_CONTEXT = 8  # characters on each side

_DOUBLE_BYTE_CODECS = {"gb18030": "GBK", "cp932": "Shift JIS"}
_CJK_RUN = re.compile("[\u3000-\u9fff\ue000-\uf8ff\uff00-\uffef][^\0-\x20]{7,80}")
_CHINESE_OR_JAPANESE = re.compile("[\u3000-\u30ff\u4e00-\u9fff\uff01-\uff1f]{3,}")
_MIN_RECOVERED_CHARACTERS = 5
_MIN_RECOVERED_SHARE = 0.25


class Mojibake(Detector):
    """Finds text that becomes likely UTF-8 when it is encoded in a legacy codec again."""

    kind = "mojibake"
    cause = "UTF-8 bytes were decoded in another encoding, between the model and the screen or in the prompt."
    advice = "Set UTF-8 wherever the text is read: the HTTP client, the file, or the console (chcp 65001)."
    explained_by = ("marker_leak",)

    def scan(self, window: Window) -> Iterator[Hit]:
        if window.text.isascii():
            return
        for hit in chain(_single_byte_misreadings(window), _double_byte_misreadings(window)):
            if not window.is_quoted(hit.start) and not window.discusses(_TOPIC):
                yield hit


class _SingleByteCodec:
    """How a codec shows UTF-8, and the way back."""

    def __init__(self, codec: str) -> None:
        self._byte_by_code_point = {}
        for byte in range(0x80, 0x100):
            character = bytes([byte]).decode(codec, "ignore") or chr(byte)
            self._byte_by_code_point[ord(character)] = byte
        if codec == "cp1252":  # Latin-1 differs only in showing these bytes as control characters
            self._byte_by_code_point |= {byte: byte for byte in range(0x80, 0xA0)}
        continuation = self._any_byte(0x80, 0xBF)
        two_bytes = f"{self._any_byte(0xC2, 0xDF)}{continuation}"
        three_bytes = f"{self._any_byte(0xE0, 0xEF)}{continuation}{{2}}"
        four_bytes = f"{self._any_byte(0xF0, 0xF4)}{continuation}{{3}}"
        self.misread_utf8 = re.compile(f"(?:{two_bytes}|{three_bytes}|{four_bytes})+")

    def _any_byte(self, first: int, last: int) -> str:
        """A regex class of the characters that show these bytes."""
        characters = [chr(code) for code, byte in self._byte_by_code_point.items() if first <= byte <= last]
        return f"[{''.join(characters)}]"

    def recover(self, misread: str) -> str:
        data = misread.translate(self._byte_by_code_point).encode("latin-1")
        return data.decode(errors="ignore")


_single_byte_codec = cache(_SingleByteCodec)


def _single_byte_misreadings(window: Window) -> Iterator[Hit]:
    """UTF-8 read a byte at a time. Once one match in a step is confirmed, the later ones need only be plausible."""
    if not _TWO_HIGH_BYTES.search(window.text, window.step_start, window.step_end + 1):
        return
    confirmed = False
    for python_name, name in _SINGLE_BYTE_CODECS.items():
        codec = _single_byte_codec(python_name)
        for match in window.matches(codec.misread_utf8):
            start, end = match.span()
            misread = match[0]
            recovered = codec.recover(misread)
            if not _is_plausible(misread, recovered, character_before(window.text, start)):
                continue
            if not confirmed:
                confirmed = recovered in _CERTAIN_PUNCTUATION or _ftfy_agrees(window.text, start, end)
            if confirmed:
                yield Hit(start, end, f"{excerpt(misread)} is {excerpt(recovered)} in UTF-8, read as {name}.")


def _is_plausible(misread: str, recovered: str, previous_character: str) -> bool:
    """Whether the recovered text is likely. Healthy text is valid UTF-8 by chance here and there, as in ─┐ or IRMÃ”."""
    if _BOX_DRAWING.fullmatch(misread):
        is_russian = all("а" <= letter <= "я" for letter in recovered.lower())
        return is_russian and len(set(recovered)) >= _MIN_LETTERS_IN_BOX_DRAWING
    too_long_for_chance = len(recovered) >= 3 or (len(recovered) == 2 and len(misread) >= 6)
    if too_long_for_chance:
        return True
    if len(misread) == 2:
        ends_word_in_capitals = previous_character.isupper() and misread[1] in _AFTER_A_WORD
        starts_in_cyrillic = "\u0400" <= misread[0] <= "\u04ff"
        if ends_word_in_capitals or starts_in_cyrillic:
            return False
    return _LIKELY_CHARACTER.match(recovered) is not None


def _ftfy_agrees(text: str, start: int, end: int) -> bool:
    from ftfy.badness import is_bad  # Imported here because it would slow every start-up.

    return is_bad(text[max(0, start - _FTFY_CONTEXT) : end + _FTFY_CONTEXT])


def _double_byte_misreadings(window: Window) -> Iterator[Hit]:
    """UTF-8 read as GBK or Shift JIS. That drops bytes, so it is enough that much of the text can be recovered."""
    for match in window.matches(_CJK_RUN):
        misread = match[0]
        for python_name, name in _DOUBLE_BYTE_CODECS.items():
            decoded = misread.encode(python_name, "replace").decode(errors="replace")
            recovered = "".join(_CHINESE_OR_JAPANESE.findall(decoded))
            if len(recovered) >= max(_MIN_RECOVERED_CHARACTERS, _MIN_RECOVERED_SHARE * len(misread)):
                message = f"{excerpt(misread)} holds {excerpt(recovered)} in UTF-8, read as {name}."
                yield Hit(match.start(), match.end(), message)
