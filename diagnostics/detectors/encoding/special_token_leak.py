"""Control tokens printed as text."""

import re
from collections.abc import Iterable, Iterator

from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, topic

_SHAPES = (
    r"<[|｜][\w▁.:/-]{1,60}[|｜]>|<\|[a-z_]{3,30}>|<[a-z_]{3,30}\|>"
    r"|<(?:(?:start|end)_of_[a-z]+|bos|eos|pad|unk|eot|eop|sop|unused\d+|extra_id_\d+|/?s)>|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]|\[(?:PAD\d+|gMASK)\]|(?:\[PAD\]){2}"
)
# Some vocabularies list these as tokens, but a reply is meant to show them.
_MARKUP = re.compile(
    r"</?(?:think|thinking|reasoning|answer|response|tool_call|tool_response|table|caption|t[rdh]|thead|tbody|tfoot"
    r"|h[1-6]|blockquote|strong|em|[biup]|su[bp]|code|img|div|span|a|ul|li|html|body)>|\[/?THINK\]|[\w\s]*|.",
)
_TOPIC = topic(
    r"(?:special|control|stop|end|eos|bos|padding|unknown|these|this|sequence)[ -](?:token|marker|string|sequence)"
    r"|tokeni[sz]|(?:chat|prompt|instruct\w*) (?:template|format)|chatml|delimit|vocabular|特殊|トークン|токен"
)
_WORD_BEFORE = re.compile(r"(?:[\w,:|*-] |[(*]|[\u3040-\u9fff])\Z")
_WORD_AFTER = re.compile(r" [\w(|–—-]|[,.;:)?*]|[\u3040-\u9fff、，。]")
_MID_SENTENCE = re.compile(r"[),]| [a-z]")
_PLACEHOLDER = re.compile(r" <(?!pad|unk|[be]os)[a-z-]{3,}>")
_SUBJECT = re.compile(r" (?:is|and|or|token|[a-z]{3,}s) |: | [–—-] ")


class SpecialTokenLeak(Detector):
    kind = "special_token_leak"
    cause = "The chat template or the end-of-turn token does not match the model, so a control token was shown as text."
    advice = "Check the template and end tokens with `tokenglass inspect`; until then, add the token with --stop."

    def __init__(self, special_tokens: Iterable[str]) -> None:
        shapes = re.compile(_SHAPES)
        own = {token for token in special_tokens if not (shapes.fullmatch(token) or _MARKUP.fullmatch(token))}
        self._pattern = re.compile("|".join([_SHAPES, *map(re.escape, sorted(own, key=len, reverse=True))]))
        self._struck_out = False

    def scan(self, window: Window) -> Iterator[Hit]:
        for match in window.matches(self._pattern):
            start, end = match.span()
            if self._is_html(match) or window.fenced(start) or window.quoted(start) or _used_as_word(match):
                continue
            if not window.discusses(_TOPIC):
                yield Hit(start, end, f"The control token {match[0]} appears in the text.")

    def _is_html(self, match: re.Match[str]) -> bool:
        """<s> is also strike-through. As a token it opens the reply or is doubled, and </s> closes nothing."""
        if match[0] not in ("<s>", "</s>"):
            return False
        was_open, self._struck_out = self._struck_out, match[0] == "<s>"
        text, end = match.string, match.end()
        if not self._struck_out:
            return was_open or _MID_SENTENCE.match(text, end) is not None
        wraps_reply = text.startswith("<s> ") and "</s>" not in text.rstrip().removesuffix("</s>")
        return not (text.startswith("<s>", end) or wraps_reply)


def _used_as_word(match: re.Match[str]) -> bool:
    """A leaked token sits between turns; a mentioned one has a place in a sentence."""
    text, (start, end) = match.string, match.span()
    if match[0] == "<unk>" and text.count("<unk>") >= 3:  # This one stands for a word when it leaks, too.
        return "token" in text
    if match[0] == "<pad>" and text[start - 1 : start] == " " and _PLACEHOLDER.search(text):  # Dutch for <path>
        return True
    if _WORD_BEFORE.search(text, max(0, start - 2), start) and _WORD_AFTER.match(text, end):
        return True
    return not text[start - 1 : start].strip() and _SUBJECT.match(text, end) is not None
