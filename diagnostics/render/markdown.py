"""Markdown in which outside text stays text."""

import re
from collections.abc import Iterable, Sequence

from tokenglass.configs import one_line, visible
from tokenglass.engine.text.fences import code_block

_MARKUP = re.compile(
    r"""
      [\\`*\[\]<>|&~$]
    | (?<!\w)_ | _(?!\w)    # an underscore inside a word is no emphasis
    """,
    re.VERBOSE,
)


def text(value: object) -> str:
    """A value on one line, with its markup escaped. None is empty."""
    if value is None:
        return ""
    return _MARKUP.sub(r"\\\g<0>", one_line(str(value)))


def code(value: str, language: str = "text") -> str:
    """A code block that nothing inside it can close."""
    return code_block(visible(value), language)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * len(heads)
    lines = [_row(heads), _row(rule), *map(_row, rows)]
    return "\n".join(lines)


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(text, cells))} |"
