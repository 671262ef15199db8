"""Words as this machine's shell spells them. On Windows, a backslash is part of a path and escapes nothing."""

import shlex
import sys
from collections.abc import Iterable

if sys.platform == "win32":
    from mslex import quote
else:
    from shlex import quote

__all__ = ["join", "quote", "split"]


def split(text: str) -> list[str]:
    """The words of a text, without their quotes. Nothing is expanded. Raises ValueError if a quote is not closed."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)


def join(words: Iterable[str]) -> str:
    """A command that the user can paste."""
    return " ".join(map(quote, words))
