"""Where a reply starts when it continues another, or branches from one of its tokens."""

from dataclasses import dataclass, field, replace

from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import ENDED, Alternative, Loaded, Token
from tokenglass.engine.reply import Reply


@dataclass
class Start:
    """The part of a reply that is given, from which the model goes on. It is empty for a new reply."""

    text: str = ""
    opener: str = ""  # the reasoning marker that the template wrote, which is no part of the prefix
    tokens: list[Token] = field(default_factory=list)  # if known for this model; they take precedence over the text
    starts: list[int] = field(default_factory=list)  # the tokens at which a request, and so its clock, began

    @property
    def shown(self) -> str:
        """The reply's content before the model adds to it."""
        return self.opener + self.text

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens if token.id is not None]

    def inherited_tokens(self, reply: Reply) -> list[Token]:
        """The tokens before the reply's own. Only the engine knows what text the last one completes."""
        if not self.tokens or not reply.prompt:
            return self.tokens
        *earlier, last = self.tokens
        last_text = reply.prompt.prefix[len(_text_of(earlier)) :]
        return [*earlier, replace(last, text=last_text)]


def start_at_end(entry: Entry, tokens: list[Token], loaded: Loaded | None) -> Start:
    """The start for going on from the end of this reply, whose stored tokens are `tokens`."""
    if unrecorded(entry, tokens):
        tokens = []
    elif entry.details.get("finish_reason") in ENDED:
        tokens = tokens[:-1]  # its last token ended the turn
    return _start(entry, _without_opener(entry), tokens, loaded)


def start_at_token(entry: Entry, tokens: list[Token], index: int, choice: Alternative, loaded: Loaded | None) -> Start:
    """The start for a reply that is the same as this one up to token `index`, and has `choice` there."""
    before_tokens = unrecorded(entry, tokens)
    kept = tokens[:index]
    held = kept[-1].held if kept else ""  # sampled, but not emitted by then
    text = before_tokens + _text_of(kept) + held + choice.text
    if before_tokens:
        return _start(entry, text, [], loaded)
    return _start(entry, text, [*kept, _chosen_token(choice, in_place_of=tokens[index])], loaded)


def unrecorded(entry: Entry, tokens: list[Token]) -> str:
    """The start of a reply that its tokens do not cover, because it was continued from text."""
    text = _without_opener(entry)
    tokens_start = max(0, text.rfind(_text_of(tokens)))
    return text[:tokens_start]


def _start(entry: Entry, text: str, tokens: list[Token], loaded: Loaded | None) -> Start:
    """A start with these tokens if the loaded model is the one that made them, and otherwise with the text alone."""
    opener = entry.details.get("opener", "")
    same_model = loaded and loaded.fingerprint and loaded.fingerprint == entry.details.get("fingerprint")
    if not same_model or not tokens:
        return Start(text, opener)
    earlier_starts = [at for at in entry.details.get("starts", []) if at < len(tokens)]
    return Start(text, opener, tokens, starts=[*earlier_starts, len(tokens)])


def _chosen_token(choice: Alternative, in_place_of: Token) -> Token:
    """The token for an alternative. It was drawn from the same distribution as the token that it replaces."""
    has_escaped_bytes = "\\x" in choice.text  # then the text does not give the token's bytes
    return Token(
        id=choice.id,
        piece=None,
        raw="" if has_escaped_bytes else choice.text.encode().hex(),
        text=choice.text,
        time=in_place_of.time,
        logprob=choice.logprob,
        entropy=in_place_of.entropy,
        top=in_place_of.top,
    )


def _without_opener(entry: Entry) -> str:
    return entry.content.removeprefix(entry.details.get("opener", ""))


def _text_of(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)
