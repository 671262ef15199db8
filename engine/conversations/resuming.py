"""Where a reply starts when it continues another, or branches from one of its tokens."""

from dataclasses import dataclass, field, replace

from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import ENDED, Alternative, Loaded, Token
from tokenglass.engine.reply import Reply


@dataclass
class Start:
    text: str = ""
    opener: str = ""  # the reasoning marker that the template wrote, which is no part of the prefix
    tokens: list[Token] = field(default_factory=list)  # if known for this model; they take precedence over the text
    starts: list[int] = field(default_factory=list)  # the tokens at which a request, and so its clock, began

    @property
    def shown(self) -> str:
        return self.opener + self.text

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens if token.id is not None]

    def inherited(self, reply: Reply) -> list[Token]:
        """The tokens before the reply's own. Only the engine knows what text the last one completes."""
        if not self.tokens or not reply.prompt:
            return self.tokens
        *earlier, last = self.tokens
        return [*earlier, replace(last, text=reply.prompt.prefix[sum(len(token.text) for token in earlier) :])]


def _start(entry: Entry, text: str, tokens: list[Token], loaded: Loaded | None) -> Start:
    opener = entry.details.get("opener", "")
    same = loaded and loaded.fingerprint and loaded.fingerprint == entry.details.get("fingerprint")
    if not same or not tokens:
        return Start(text, opener)
    starts = [at for at in entry.details.get("starts", []) if at < len(tokens)]
    return Start(text, opener, tokens, [*starts, len(tokens)])


def unrecorded(entry: Entry, tokens: list[Token]) -> str:
    """The start of a reply that its tokens do not cover, because it was continued from text."""
    body = entry.content.removeprefix(entry.details.get("opener", ""))
    return body[: max(0, body.rfind("".join(token.text for token in tokens)))]


def continuing(entry: Entry, tokens: list[Token], loaded: Loaded | None) -> Start:
    text = entry.content.removeprefix(entry.details.get("opener", ""))
    if unrecorded(entry, tokens):
        tokens = []
    elif entry.details.get("finish_reason") in ENDED:  # its last token ended the turn
        tokens = tokens[:-1]
    return _start(entry, text, tokens, loaded)


def branching(entry: Entry, tokens: list[Token], index: int, choice: Alternative, loaded: Loaded | None) -> Start:
    before = unrecorded(entry, tokens)
    text = before + "".join(token.text for token in tokens[:index]) + (tokens[index - 1].held if index else "")
    raw = "" if "\\x" in choice.text else choice.text.encode().hex()
    old = tokens[index]
    picked = Token(
        choice.id, None, raw, choice.text, old.time, logprob=choice.logprob, entropy=old.entropy, top=old.top
    )
    return _start(entry, text + choice.text, [] if before else [*tokens[:index], picked], loaded)
