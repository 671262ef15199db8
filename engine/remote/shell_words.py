"""The words of a line for the shell, each with its place, so that one can be taken out and the rest stay as typed."""

import re
import sys
from typing import NamedTuple

from tokenglass.configs import shell

_SH_TOKEN = re.compile(
    r"""
      (?P<gap> (?: [ \t] | \\\n )+ | \#[^\n]* )
    | (?P<redirection> (?: \d*[<>]+& | &>+ | \d*[<>]+ ) [ \t]* (?: '[^']*' | "[^"]*" | [^\s;&|] )* )
    | (?P<separator> [;&|\n()]+ )
    | (?P<word> (?: '[^']*' | "(?:\\.|[^"\\])*" | \$\([^)]*\) | `[^`]*` | \\[^\n] | [^\s'"\\;&|<>()] )+ )
    """,
    re.VERBOSE,
)
_CMD_TOKEN = re.compile(  # for Windows
    r"""
      (?P<gap> [ \t]+ )
    | (?P<redirection> \d*[<>]+&? [ \t]* (?: "[^"]*" | [^\s&|] )* )
    | (?P<separator> [&|\n]+ )
    | (?P<word> (?: "(?:\\"|[^"])*" | \^. | [^\s"&|<>] )+ )
    """,
    re.VERBOSE,
)
_TOKEN = _CMD_TOKEN if sys.platform == "win32" else _SH_TOKEN
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=|$)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?==)")


class Word(NamedTuple):
    typed: str
    start: int
    end: int

    @property
    def text(self) -> str:
        """The word without its quotes. Nothing in it is expanded."""
        try:
            return " ".join(shell.split(self.typed))
        except ValueError:
            return self.typed

    @property
    def is_flag(self) -> bool:
        return bool(_FLAG.match(self.text))

    @property
    def assigned_name(self) -> str | None:
        """The NAME, if it is NAME=VALUE."""
        name = _ASSIGNMENT.match(self.typed)
        return name[0] if name else None


def simple_commands(line: str, start: int = 0, end: int | None = None) -> list[list[Word]]:
    """The words of each command in a part of a line, without redirections and comments."""
    commands: list[list[Word]] = [[]]
    for token in _TOKEN.finditer(line, start, len(line) if end is None else end):
        if token["separator"]:
            commands.append([])
        elif token["word"]:
            commands[-1].append(Word(token[0], token.start(), token.end()))
    return [words for words in commands if words]
