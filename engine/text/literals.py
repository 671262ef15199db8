"""The values in a tool call, in the spellings that models use: JSON, Python's and Gemma's."""

import json
import re
from typing import Any, NoReturn

DEEPEST = 150  # levels of objects and lists in a request
_STRING = re.compile(
    r"""
      <\|"\|> (?P<verbatim> .*? ) <\|"\|>       # Gemma's, in which nothing is escaped
    | (?P<quote> ["'] ) (?P<escaped> (?: \\. | [^\\] )*? ) (?P=quote)
      (?= \s*+ (?: [,:)\]}] | \Z ) )            # a quote that the value's end does not follow is part of the string
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(
    r"""
      (?: \\u [0-9a-fA-F]{4} )+                         # in one run, so that a surrogate pair stays together
    | \\U00 (?: 0[0-9a-fA-F] | 10 ) [0-9a-fA-F]{4}      # up to U+10FFFF
    | \\x [0-9a-fA-F]{2}
    | \\ [nrtbf\\/'"]
    """,
    re.VERBOSE,
)
_NUMBER_OR_CONSTANT = re.compile(r"[\w.+-]+")
_UNQUOTED_KEY = re.compile(r"""[^\s:=,"'{}()][^:=,{}()]*""")
_SPACE = re.compile(r"\s+")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSING_BRACKETS = {"{": "}", "(": ")", "[": "]"}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)  # Python's default takes NaN and Infinity


def parse_json(text: str) -> Any:
    """Parse strict JSON. Any failure is a ValueError."""
    try:
        return STRICT_JSON.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def to_json(value: Any) -> str:
    """Write a value as JSON that can be encoded as UTF-8. Beyond ASCII, only lone surrogates are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def is_too_deep(value: Any) -> bool:
    """Whether a JSON value nests so deeply that copying or writing it could exhaust Python's stack."""
    level = [value]
    for _ in range(DEEPEST):
        objects = [inner for outer in level if isinstance(outer, dict) for inner in outer.values()]
        level = objects + [inner for outer in level if isinstance(outer, list) for inner in outer]
        if not level:
            return False
    return True


def member(value: Any, *path: str) -> Any:
    """Follow these keys into nested JSON objects. The result is None if the path leads nowhere."""
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def read_literal(text: str, at: int = 0) -> tuple[Any, int]:
    """Read the value that begins at `at`, and return it with the index of its end. A fault is a ValueError.

    Beyond JSON, it takes Python's constants and quotes, Gemma's strings, keys without quotes, and `(a=1)` as an object.
    """
    at = _skip_space(text, at)
    string = _STRING.match(text, at)
    if string:
        return _string_value(string), string.end()
    word = _NUMBER_OR_CONSTANT.match(text, at)
    if word:
        return parse_json(_PYTHON_CONSTANTS.get(word[0], word[0])), word.end()
    closing = _CLOSING_BRACKETS.get(text[at : at + 1])
    if not closing:
        raise ValueError(f"no value at character {at}")

    is_array = closing == "]"
    keys = []
    values = []
    at = _skip_space(text, at + 1)
    while not text.startswith(closing, at):
        if not is_array:
            key, at = _read_key(text, at)
            keys.append(key)
        value, at = read_literal(text, at)
        values.append(value)
        at = _skip_space(text, at)
        if text.startswith(",", at):
            at = _skip_space(text, at + 1)
        elif not text.startswith(closing, at):
            raise ValueError(f"no comma at character {at}")
    if is_array:
        return values, at + 1
    return dict(zip(keys, values, strict=True)), at + 1


def _read_key(text: str, at: int) -> tuple[str, int]:
    """Read an object's key and the `:` or `=` after it. Return the key and the index after that sign."""
    unquoted = _UNQUOTED_KEY.match(text, at)
    if unquoted and not _STRING.match(text, at):
        key = unquoted[0].rstrip()
        at = unquoted.end()
    else:
        key, at = read_literal(text, at)
    at = _skip_space(text, at)
    if not text.startswith((":", "="), at):
        raise ValueError(f"no value for {key}")
    return str(key), at + 1


def _string_value(string: re.Match[str]) -> str:
    if string["verbatim"] is not None:
        return string["verbatim"]
    return _ESCAPE.sub(_unescape, string["escaped"])


def _unescape(match: re.Match[str]) -> str:
    """The text that an escape stands for. JSON knows all but Python's three."""
    escape = match[0]
    if escape.startswith(("\\U", "\\x")):
        return chr(int(escape[2:], 16))
    if escape == "\\'":
        return "'"
    return str(json.loads(f'"{escape}"'))


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
