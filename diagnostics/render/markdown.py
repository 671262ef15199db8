"""Markdown in which outside text stays text."""

import re
from collections.abc import Iterable, Sequence

from tokenglass.configs import one_line, visible
from tokenglass.engine.text.fences import code_block


def text(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", one_line("" if value is None else str(value)))


def code(value: str, language: str = "text") -> str:
    return code_block(visible(value), language)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[text(head) for head in heads], ["---"] * len(heads), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
