"""Blocks of code, highlighted by Pygments."""

from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType, is_token_subtype
from pygments.util import ClassNotFound
from rich.style import Style

from tokenglass.tui.growing_text import GrowingText
from tokenglass.tui.lines import BLANK, Fragment, Line, fit, line, spread, styled, wrap
from tokenglass.tui.theme import ColourScheme

_MAX_HIGHLIGHTED_CHARACTERS = 40_000  # beyond this, highlighting would stall the screen
_STYLE_NAMES = {  # attributes of ColourScheme
    Comment: "muted",
    String: "good",
    Number: "warn",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Name.Function: "user",
    Name.Class: "warn",
    Name.Tag: "user",
    Name.Builtin: "accent",
    Name.Decorator: "accent",
    Generic.Inserted: "good",
    Generic.Deleted: "bad",
}


def code_lines(code: str, language: str, width: int, colours: ColourScheme, growing: bool) -> list[Line]:
    """A block of code on a shaded background, with its language named at the top right.

    A block that is still growing is highlighted line by line, so that only its last line is new work.
    """
    code = code.removesuffix("\n")
    header = spread(BLANK, line((f"{language} ", colours.muted)), width)
    rows = [styled(header, colours.surface)]
    if growing:
        rows += _growing_block(language, width, colours).rows(code)
    else:
        rows += _shaded_rows(code, language, width, colours)
    rows.append(styled(fit(BLANK, width), colours.surface))
    return rows


@lru_cache(4)
def _growing_block(language: str, width: int, colours: ColourScheme) -> GrowingText:
    return GrowingText(lambda source_line: _shaded_rows(source_line, language, width, colours))


@lru_cache(256)
def _shaded_rows(code: str, language: str, width: int, colours: ColourScheme) -> list[Line]:
    rows = []
    for fragments in _highlight(code, language, colours):
        for row in wrap(width - 2, *fragments):
            rows.append(styled(fit(line(" ") + row, width), colours.surface))
    return rows


def _highlight(code: str, language: str, colours: ColourScheme) -> list[list[Fragment]]:
    """The coloured fragments of each line of the code."""
    code_with_newline = code + "\n"
    lexer = _lexer(language) if len(code) < _MAX_HIGHLIGHTED_CHARACTERS else None
    if lexer:
        runs = [(text, _style_for(kind, colours)) for kind, text in lexer.get_tokens(code_with_newline)]
    else:
        runs = [(code_with_newline, colours.text)]

    source_lines = []
    current: list[Fragment] = []
    for text, style in runs:
        for index, piece in enumerate(text.split("\n")):
            if index > 0:
                source_lines.append(current)
                current = []
            if piece:
                current.append((piece, style))
    return source_lines


@lru_cache(32)
def _lexer(language: str) -> Lexer | None:
    if not language:
        return None
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


def _style_for(kind: _TokenType, colours: ColourScheme) -> Style:
    for parent, name in _STYLE_NAMES.items():
        if is_token_subtype(kind, parent):
            style: Style = getattr(colours, name)
            return style
    return colours.text
