"""Sentences whose words run together."""

import re
from collections.abc import Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, excerpt

# Latin, Greek and Cyrillic: scripts that always put spaces between words.
_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏΆ-ԯẠ-ỹ]"
_LONG_WORD = re.compile(f"(?<!{_LETTER}){_LETTER}{{16}}|\\A{_LETTER}{{16}}")
_WORD = re.compile(f"{_LETTER}+")
_CODE = re.compile(r"[_=@\\{}<>\[\]|^~]|/.*/|\w\(\)|(?<=[^#\n])#\w|www\.|[a-z]\.[a-z]|[^\0-ԯẠ-ỹ‐-…]")
_HUMP = re.compile("[a-z][A-Z]")
_CLAUSE = re.compile(rf"{_LETTER}{{3}}(?:,|[.!?:]\n*(?![a-z])){_LETTER}{{2}}")
_ENGLISH = re.compile(
    "[Tt]he|and|[Yy]ou|that|with|[Tt]his|for|have|from|are|was|will|can|not|which|when|what|how|into|about"
    "|would|isa|of|ing[ait]|ed(?:to|in|by|on)|to(?:be|get|make|use|help)|[Ii]tis"
)
_OPENER = re.compile("(?:The|This|It|I|You|We|Here|There|Yes,|No,|Sure[,!])[a-zA-Z'’]")
_ONE_PER_WORD = re.compile("[άέήίόύώẠ-ỹ]")  # the accent of Greek, the tone of Vietnamese
_NEXT_LONG_WORDS = re.compile(f"(?: [^ ]*{_LETTER}{{16}}[^ ]*){{0,3}}")
# Korean, Hebrew and Arabic space their words too, and have no compounds this long.
_LONG_ELSEWHERE = re.compile(r"(?:[가-힣][,.!?]?){30,}|(?:[א-תء-ي][,.،!?]?){40,}")
_REACH = 200


class MissingSpaces(Detector):
    kind = "missing_spaces"
    cause = "Tokens were decoded one at a time by a decoder that strips the space at the start of each."
    advice = "Decode with the earlier tokens as context, or join the tokens' bytes; `tokenglass tokenize` shows them."
    explained_by = ("marker_leak", "mojibake", "repetition")

    def __init__(self) -> None:
        self._open = False

    def scan(self, window: Window) -> Iterator[Hit]:
        text = window.text
        for run in () if text.isascii() else window.matches(_LONG_ELSEWHERE):
            if (
                list(run[0]) != sorted(run[0])
                and len(set(run[0])) < 0.9 * len(run[0])
                and not window.fenced(run.start())
            ):
                yield Hit(*run.span(), f"Words run together without spaces: {excerpt(run[0])}.")
        word = next(window.matches(_LONG_WORD), None)
        was_open, self._open = self._open, False
        if word is None and not was_open:
            return
        at = word.start() if word else window.lo
        if window.fenced(at) or window.quoted(at):
            return
        start = max(text.rfind(" ", 0, at) + 1, at - _REACH)
        end = text.find(" ", at)
        end = len(text) if end < 0 else end
        if more := _NEXT_LONG_WORDS.match(text, end):  # a space survives here and there
            end = more.end() if _runs_together(text[start : more.end()], False) else end
        # The words that border a run of whole lines belong to healthy lines.
        if text[start - 1 : start] == " ":
            start = text.find("\n", start, at) + 1 or start
        if end < len(text):
            end = max(text.rfind("\n", at, end), 0) or end
        end = max(text.find("\n```", at, end), 0) or end
        opens = text[start - 1 : start] != " " or (text[start - 2 : start - 1] in ".!?" and text[start].isupper())
        whole_lines = (opens and text[end : end + 1] != " ") or start <= 1
        if _runs_together(text[start:end], whole_lines):
            self._open = end > window.hi
            yield Hit(start, end, f"Words run together without spaces: {excerpt(text[start:end])}.")


def _runs_together(text: str, whole_lines: bool) -> bool:
    """Compounds, identifiers and sequences are long too, but have neither a sentence's small words nor its clauses."""
    words = _WORD.findall(text)
    letters = sum(map(len, words))
    if letters < 28 or letters < 6 * len(words) or letters < 0.75 * len(text) or _CODE.search(text):
        return False
    if sum(map(str.isupper, text)) > 0.2 * letters or len(_HUMP.findall(text)) > letters / 10:
        return False
    lead_in = text.rstrip().endswith(":") and _OPENER.match(text) is not None
    sentence = whole_lines and (lead_in or any(mark in text for mark in ".!?"))
    english = _ENGLISH.findall(text)
    if letters < 11 * len(words):
        return sentence and len(set(english)) >= 3 and "\n" not in text.strip()
    if max(len(_ONE_PER_WORD.findall(word)) for word in words) >= 4:
        return True
    if sentence and _OPENER.match(text) and re.search("is|was|in|to|on", text) and (_HUMP.search(text) or english[1:]):
        return True
    if sentence and letters >= 45 and _CLAUSE.search(text):
        return True
    if text.count("\n") > letters / 22 and not sentence:
        return False
    return len(set(english)) >= (2 if sentence else 4) and len(english) >= letters / 30
