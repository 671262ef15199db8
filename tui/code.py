"""Highlighted blocks of code."""

from functools import lru_cache

from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from tokenglass.tui.lines import Line, Part, fit, line, spread, styled, wrap
from tokenglass.tui.theme import Ink

_MOST = 40_000  # characters; beyond this, highlighting would stall the screen
_COLOURS = (
    (kinds.Comment, "muted"),
    (kinds.String, "good"),
    (kinds.Number, "warn"),
    (kinds.Keyword, "keyword"),
    (kinds.Operator.Word, "keyword"),
    (kinds.Name.Function, "user"),
    (kinds.Name.Class, "warn"),
    (kinds.Name.Tag, "user"),
    (kinds.Name.Builtin, "accent"),
    (kinds.Name.Decorator, "accent"),
    (kinds.Generic.Inserted, "good"),
    (kinds.Generic.Deleted, "bad"),
)


def code_lines(code: str, language: str, width: int, ink: Ink, growing: bool) -> list[Line]:
    """A block that is still growing is highlighted line by line, so that only its last line is new work."""
    code = code.removesuffix("\n")
    rows = [styled(spread((), line((f"{language} ", ink.muted)), width), ink.surface)]
    for piece in code.split("\n") if growing else [code]:
        rows += _highlighted(piece, language, width, ink)
    return [*rows, styled(fit((), width), ink.surface)]


@lru_cache(32)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


@lru_cache(1024)
def _highlighted(code: str, language: str, width: int, ink: Ink) -> list[Line]:
    lexer = _lexer(language) if len(code) < _MOST else None
    source: list[list[Part]] = [[]]
    for kind, text in lexer.get_tokens(code + "\n") if lexer else [(kinds.Text, code + "\n")]:
        style = getattr(ink, next((name for parent, name in _COLOURS if kinds.is_token_subtype(kind, parent)), "text"))
        for index, piece in enumerate(text.split("\n")):
            source += [[]] if index else []
            source[-1] += [(piece, style)] if piece else []
    rows = [row for parts in source[:-1] for row in wrap(width - 2, *parts)]
    return [styled(fit(line(" ") + row, width), ink.surface) for row in rows]
