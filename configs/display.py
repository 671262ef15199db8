"""Turning outside text and figures into something safe and short to show."""

_C0_CONTROLS = range(0x20)
_DELETE = 0x7F
_C1_CONTROLS = range(0x80, 0xA0)
_DIRECTION_OVERRIDES = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))
_SURROGATES = range(0xD800, 0xE000)
_CONTROL_PICTURES = 0x2400  # the start of Unicode's block of symbols for the C0 controls, such as ␛

# Tables for `str.translate`.
_CONTROL_SYMBOLS = {
    **{code: chr(_CONTROL_PICTURES + code) for code in _C0_CONTROLS if chr(code) not in "\n\t"},
    _DELETE: "␡",
    **{code: f"\\x{code:02x}" for code in _C1_CONTROLS},
    **{code: f"\\u{code:04x}" for code in (*_DIRECTION_OVERRIDES, *_SURROGATES)},
}
_ONE_LINE_SYMBOLS = {**_CONTROL_SYMBOLS, ord("\n"): "↵", ord("\t"): "→"}

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}


def visible(text: str) -> str:
    """Text that cannot drive a terminal: controls and direction overrides become symbols. Newlines and tabs stay."""
    return text.replace("\r\n", "\n").translate(_CONTROL_SYMBOLS)


def one_line(text: str, width: int | None = None) -> str:
    """Like `visible`, with newlines and tabs as symbols too, cut to `width` characters."""
    line = text.translate(_ONE_LINE_SYMBOLS)
    if width is None or len(line) <= width:
        return line
    return line[: width - 1] + "…"


def size(count: float) -> str:
    """A number of bytes in the largest unit that it fills, such as 1.5 GiB."""
    for unit, unit_bytes in _UNITS.items():
        if count >= unit_bytes:
            return f"{count / unit_bytes:.1f} {unit}"
    return f"{count:.0f} B"
