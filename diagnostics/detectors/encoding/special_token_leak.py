"""Control tokens printed as text."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from tokenglass.diagnostics.detectors.invitation import Invitation
from tokenglass.diagnostics.detectors.window import Detector, Hit, Window, character_before, topic

_WELL_KNOWN_TOKENS = "|".join(
    (
        r"<[|｜][\w▁.:/-]{1,60}[|｜]>",  # <|im_end|>
        r"<\|[a-z_]{3,30}>|<[a-z_]{3,30}\|>",  # <|turn> and <turn|>
        r"<(?:(?:start|end)_of_[a-z]+|bos|eos|pad|unk|eot|eop|sop|unused\d+|extra_id_\d+|/?s)>",
        r"<</?SYS>>",
        r"\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]",
        r"\[(?:PAD\d+|gMASK)\]|(?:\[PAD\]){2}",
    )
)
# Some vocabularies list these as tokens, but a reply is meant to show them.
_MEANT_TO_SHOW = re.compile(
    r"""
      </? (?: think|thinking|reasoning|answer|response|tool_call|tool_response
            | table|caption|t[rdh]|thead|tbody|tfoot|h[1-6]|blockquote|strong|em|[biup]|su[bp]|code|img|div|span|a|ul|li
            | html|body ) >
    | \[/?THINK\]
    | [\w\s]*   # plain words and whitespace
    | .
    """,
    re.VERBOSE,
)
_TOPIC = topic(
    r"(?:special|control|stop|end|eos|bos|padding|unknown|these|this|sequence)[ -](?:token|marker|string|sequence)"
    r"|tokeni[sz]|(?:chat|prompt|instruct\w*) (?:template|format)|chatml|delimit|vocabular|特殊|トークン|токен"
)

# What stands around a token that is mentioned in a sentence.
_SENTENCE_BEFORE = re.compile(r"(?:[\w,:|*-] |[(*]|[\u3040-\u9fff])\Z")
_SENTENCE_AFTER = re.compile(r" [\w(|–—-]|[,.;:)?*]|[\u3040-\u9fff、，。]")
_PREDICATE = re.compile(r" (?:is|and|or|token|[a-z]{3,}s) |: | [–—-] ")  # after one that is the subject
_MID_SENTENCE = re.compile(r"[),]| [a-z]")
_PLACEHOLDER = re.compile(r" <(?!pad|unk|[be]os)[a-z-]{3,}>")
_USERS_TURN = re.compile(r"\s?(?:user|system)\b")
_MANY_UNKNOWNS = 3


class SpecialTokenLeak(Detector):
    """Finds control tokens, of well-known shapes or the model's own, that the reply does not merely mention."""

    kind = "special_token_leak"
    cause = "The chat template or the end-of-turn token does not match the model, so a control token was shown as text."
    advice = "Check the template and end tokens with `tokenglass inspect`; until then, add the token with --stop."

    def __init__(self, special_tokens: Iterable[str], invitation: Invitation) -> None:
        self._is_invited = cache(invitation.allows_control_token)
        well_known = re.compile(_WELL_KNOWN_TOKENS)
        others = {
            token for token in special_tokens if not well_known.fullmatch(token) and not _MEANT_TO_SHOW.fullmatch(token)
        }
        longest_first = sorted(others, key=len, reverse=True)
        self._pattern = re.compile("|".join([_WELL_KNOWN_TOKENS, *map(re.escape, longest_first)]))
        self._after_open_s = False  # the last of <s> and </s> was <s>

    def scan(self, window: Window) -> Iterator[Hit]:
        for match in window.matches(self._pattern):
            token = match[0]
            start, end = match.span()
            if token in ("<s>", "</s>"):
                is_html = _is_strike_through(match, self._after_open_s)
                self._after_open_s = token == "<s>"
                if is_html:
                    continue
            if window.in_code_block(start) or window.is_quoted(start) or _is_used_as_a_word(match):
                continue
            opens_a_turn = _USERS_TURN.match(window.text, end) is not None
            if not window.discusses(_TOPIC) and not self._is_invited(token, opens_a_turn=opens_a_turn):
                yield Hit(start, end, f"The control token {token} appears in the text.")


def _is_strike_through(match: re.Match[str], after_open_s: bool) -> bool:
    """Whether <s> or </s> is HTML. As a token, <s> opens the reply or is doubled, and </s> closes nothing."""
    text = match.string
    if match[0] == "</s>":
        return after_open_s or _MID_SENTENCE.match(text, match.end()) is not None
    is_doubled = text.startswith("<s>", match.end())
    wraps_reply = text.startswith("<s> ") and "</s>" not in text.rstrip().removesuffix("</s>")
    return not is_doubled and not wraps_reply


def _is_used_as_a_word(match: re.Match[str]) -> bool:
    """Whether a token has a place in a sentence, as a mentioned one does. A leaked one sits between turns."""
    text = match.string
    token = match[0]
    start, end = match.span()
    previous_character = character_before(text, start)
    if token == "<unk>" and text.count("<unk>") >= _MANY_UNKNOWNS:  # This one stands for a word when it leaks, too.
        return "token" in text
    if token == "<pad>" and previous_character == " " and _PLACEHOLDER.search(text):  # Dutch for <path>
        return True
    if _SENTENCE_BEFORE.search(text, max(0, start - 2), start) and _SENTENCE_AFTER.match(text, end):
        return True
    stands_apart = not previous_character.strip()
    return stands_apart and _PREDICATE.match(text, end) is not None
