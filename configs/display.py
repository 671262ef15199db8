"""Turning outside text and figures into something safe and short to show."""

_CONTROLS = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"},
    0x7F: "␡",
    **{code: f"\\x{code:02x}" for code in range(0x80, 0xA0)},
    **{code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A), *range(0xD800, 0xE000))},
}
_ONE_LINE = {**_CONTROLS, ord("\n"): "↵", ord("\t"): "→"}


def visible(text: str) -> str:
    """Text that cannot drive a terminal: controls and direction overrides become symbols. Newlines and tabs stay."""
    return text.replace("\r\n", "\n").translate(_CONTROLS)


def one_line(text: str, width: int | None = None) -> str:
    """Like `visible`, with newlines and tabs as symbols too, cut to `width` characters."""
    shown = text.translate(_ONE_LINE)
    return shown if width is None or len(shown) <= width else shown[: width - 1] + "…"


def size(count: float) -> str:
    """A number of bytes, such as 1.5 GiB."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count:.0f} B"
