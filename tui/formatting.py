"""Figures, bytes and errors as short plain text."""

import math
from collections.abc import Sequence

ABSENT = "–"  # stands for a figure that was not measured
_SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇"  # a full one would touch the row above
_MAX_HEX_DIGITS = 96


def figure(value: float | None, template: str = "{:,}") -> str:
    return ABSENT if value is None else template.format(value)


def duration(ms: float | None) -> str:
    if ms is None:
        return ABSENT
    if ms < 1000:
        return f"{ms:.0f} ms"
    return f"{ms / 1000:.1f} s"


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 token" or "1,024 tokens"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def probability_of(logprob: float | None) -> float | None:
    return None if logprob is None else math.exp(min(0, logprob))


def sparkline(values: Sequence[float | None]) -> str:
    """One block for each value, as tall as its share of the largest."""
    peak = max(filter(None, values), default=1)
    levels = len(_SPARKLINE_BLOCKS)
    blocks = ""
    for value in values:
        blocks += ABSENT if value is None else _SPARKLINE_BLOCKS[min(levels - 1, int(levels * value / peak))]
    return blocks


def hex_bytes(digits: str) -> str:
    """Hex digits in pairs, such as "e5 9f". A long run is cut with an ellipsis."""
    shown = digits[:_MAX_HEX_DIGITS]
    pairs = " ".join(shown[start : start + 2] for start in range(0, len(shown), 2))
    return f"{pairs}…" if len(digits) > _MAX_HEX_DIGITS else pairs


def show_spaces(text: str) -> str:
    """Text with a dot for each space, so that the space at the edge of a token can be seen."""
    return text.replace(" ", "·")


def sentence(error: object) -> str:
    """An error's text with a capital and a full stop. A name of a setting or a file at its start keeps its case."""
    text = str(error)
    first_word = text.partition(" ")[0]
    is_setting_with_flag = text.startswith(f"{first_word} (")
    if first_word.isalpha() and not is_setting_with_flag:
        text = text[0].upper() + text[1:]
    if text and not text.endswith((".", "?", "!")):
        text += "."
    return text
