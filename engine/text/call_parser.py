"""Finding the tool calls in an answer, which may be cut anywhere.

The parser looks for a marker that opens the calls, reads a body (`call_bodies.py`), and goes on for as long as a marker
announces another one. Under Qwen 2.5's template,

    On it.<tool_call>{"name": "save", "arguments": {"text": "a"}}</tool_call>

becomes the text `On it.` and one ToolCall. Each call keeps the text that spelt it, so no character is lost. A stream is
parsed anew with each token, and a call that has not ended yet comes back with `closed` False.
"""

import re
from dataclasses import replace
from functools import lru_cache

from tokenglass.engine.markers import CallMarkers, first_tag_end, pieces
from tokenglass.engine.text.call_bodies import ARGUMENTS_FIELD, NAME_FIELD, BodyParser
from tokenglass.engine.text.call_patterns import SPACE, any_marker, marker_pattern
from tokenglass.engine.text.calls import ToolCall, short_id

# A marker that looks like ordinary text: it is blank, or begins with a brace, a placeholder or a word such as `to=`.
_LIKE_TEXT = re.compile(r"\s*(\w*=|\{|$)")
# With no marker at all, as from Llama 3, JSON is a call only if it has a name and then arguments.
_UNMARKED_CALL = re.compile(
    rf"""
    \{{ \s*
    (?: "type" \s* : \s* "function" \s* , \s* )?
    {NAME_FIELD} "[\w.:/-]+" \s* , \s*
    {ARGUMENTS_FIELD}
    """,
    re.VERBOSE,
)
_CODE_FENCE = re.compile(r"^[ \t]{0,12}(?:```|~~~)", re.MULTILINE)
_INLINE_CODE_TICKS = re.compile("(?<!`)`{1,2}(?!`)")
_WORD_AND_SPACE = re.compile(r"\w ")


def find_calls(text: str, calling: CallMarkers, *, after_lead: bool) -> list[str | ToolCall]:
    """Split an answer into its texts and its calls, which together spell it.

    `after_lead` says that a marker has opened this text as an answer, so that its start is no likelier to be a call.
    """
    return _parser_for(calling).parse(text, after_lead=after_lead)


class _CallParser:
    """The compiled patterns of one call format."""

    def __init__(self, calling: CallMarkers) -> None:
        self._salt = calling.salt
        self._bodies = BodyParser(calling)
        before_body = _before_body_pattern(calling)

        self._openings = []  # each with whether it looks like ordinary text
        for marker in calling.firsts:
            pattern = marker_pattern(marker, required=first_tag_end(marker)) + before_body
            self._openings.append((re.compile(pattern), bool(_LIKE_TEXT.match(marker))))
        self._separators = [
            re.compile(SPACE + marker_pattern(marker, required=0) + before_body) for marker in calling.nexts
        ]
        first_piece_of_last = pieces(calling.last.strip())[:1]
        self._last_marker = any_marker([calling.last, *first_piece_of_last], required=0)

    def parse(self, text: str, *, after_lead: bool) -> list[str | ToolCall]:
        """Split the text into texts and calls. Whitespace that stands alone joins the call beside it."""
        parts: list[str | ToolCall] = []
        at = 0
        while marker := self._find_opening(text, at, at_start=at == 0 and not after_lead):
            before = text[at : marker.start()]
            if before.strip():
                parts.append(before)
                at = marker.start()
            while marker:
                call, marker = self._read_call(text, at, marker, number=len(parts))
                parts.append(call)
                at += len(call.text)
            rest = text[at:]
            if not rest.strip():
                parts[-1] = replace(call, text=call.text + rest)
                return parts
        parts.append(text[at:])
        return parts

    def _find_opening(self, text: str, at: int, *, at_start: bool) -> re.Match[str] | None:
        """Find the earliest marker from `at` on that opens calls. Of two at one place, the longer counts."""
        candidates = []
        for pattern, like_text in self._openings:
            if not like_text:
                marker = _find_tagged_opening(pattern, text, at)
            elif at_start:
                marker = _match_textlike_opening(pattern, text)
            else:
                continue
            if marker:
                candidates.append(marker)
        return min(candidates, key=lambda marker: (marker.start(), -marker.end()), default=None)

    def _read_call(
        self, text: str, start: int, marker: re.Match[str], number: int
    ) -> tuple[ToolCall, re.Match[str] | None]:
        """Read the call after `marker`, whose text begins at `start`. Also return the next call's marker, if any."""
        in_marker = marker.groupdict(default="")
        body = self._bodies.read(text, marker.end(), in_marker.get("name", ""))
        next_marker, end = self._after_body(text, body.end)
        call = ToolCall(
            name=body.name or in_marker.get("name", ""),
            arguments=body.arguments,
            id=body.id or in_marker.get("id") or short_id((self._salt, number)),
            text=text[start:end],
            closed=body.closed,
        )
        return call, next_marker

    def _after_body(self, text: str, at: int) -> tuple[re.Match[str] | None, int]:
        """The marker of the next call, if one follows the body that ends at `at`, and where this call's text ends."""
        for pattern in self._separators:
            separator = pattern.match(text, at)
            if not separator:
                continue
            if separator.end() == len(text) and not separator.groupdict().get("name"):
                return None, len(text)  # so far, it may be only the marker after the last call
            return separator, at
        last_marker = self._last_marker.match(text, at)
        return None, last_marker.end() if last_marker else at


@lru_cache(maxsize=8)
def _parser_for(calling: CallMarkers) -> _CallParser:
    return _CallParser(calling)


def _before_body_pattern(calling: CallMarkers) -> str:
    """The pattern for what lies between a marker and its body."""
    if calling.syntax == "object":
        return SPACE + r"(?=\{|\Z)"
    if calling.syntax == "tags":
        return ""
    return SPACE


def _find_tagged_opening(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str] | None:
    """Find a marker that counts anywhere in the answer, unless the reply only talks about it."""
    for marker in pattern.finditer(text, at):
        if _is_in_code(text, at, marker.start()):
            continue
        follows_word = _WORD_AND_SPACE.fullmatch(text[marker.start() - 2 : marker.start()])
        if follows_word and marker.end() == len(text):
            return None  # a sentence may end with the marker: "Calls begin with <tool_call>"
        return marker
    return None


def _match_textlike_opening(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    """Match a marker that looks like ordinary text. It counts only at the start, and if a call seems to follow."""
    first_character = len(text) - len(text.lstrip())
    marker = pattern.match(text, first_character)
    if not marker:
        return None
    if not marker[0].strip():
        return marker if _UNMARKED_CALL.match(text, marker.end()) else None
    body_follows = text[marker.end() :].lstrip().startswith(("{", "<"))
    cut_after_tag = marker.end() == len(text) and "<" in marker[0]
    return marker if body_follows or cut_after_tag else None


def _is_in_code(text: str, start: int, at: int) -> bool:
    """Whether `at` is in a block of code, or after a backtick that is open on its line, in the text from `start`."""
    fences = _CODE_FENCE.findall(text, start, at)
    if len(fences) % 2 == 1:
        return True
    line_start = max(start, text.rfind("\n", 0, at) + 1)
    ticks = _INLINE_CODE_TICKS.findall(text[line_start:at])
    return len(ticks) % 2 == 1
