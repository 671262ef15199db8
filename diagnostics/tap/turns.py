"""One request against the one before it: why a server's prompt cache missed, and whether its prompt stopped growing."""

from collections import deque
from dataclasses import dataclass

from tokenglass.diagnostics.detectors.reply.truncation import least_tokens
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Done
from tokenglass.engine.text.parser import split
from tokenglass.engine.text.prefix import shared

_REMEMBERED, _AROUND = 32, 24


def _spelt(message: Message) -> str:
    calls = "".join(f"\n{call.name}({call.arguments})" for call in message.calls)
    return "".join(f"[image {image.digest[:8]}]" for image in message.images) + message.content + calls


@dataclass
class Turn:
    kind: object  # requests of other kinds share no cache
    pieces: list[tuple[str, str]]  # each with its place, in the order of a prompt
    least: int
    reasons: bool
    tokens: int | None


@dataclass
class Compared:
    miss: str | None = None  # where, without the conversation's text
    excerpt: str = ""
    unread: str | None = None


class Turns:
    def __init__(self) -> None:
        self._recent: deque[Turn] = deque(maxlen=_REMEMBERED)

    def compare(self, path: str, request: Request, done: Done) -> Compared:
        """Clients may take turns, so "the one before" is the latest of those that share the most messages."""
        messages = request.messages
        pieces = [(f"message {n} ({each.role})", _spelt(each)) for n, each in enumerate(messages, 1)]
        pieces.insert(bool(messages) and messages[0].role == "system", ("the tools", request.settings.tools or ""))
        reasons = any(split(each.parts).reasoning for each in messages)
        new = Turn((path, request.settings.model), pieces, least_tokens(messages), reasons, done.prompt_tokens)
        texts, alike = {text for _, text in pieces}, [each for each in reversed(self._recent) if each.kind == new.kind]
        self._recent.append(new)
        if not (old := max(alike, key=lambda each: sum(text in texts for _, text in each.pieces), default=None)):
            return Compared()
        cached = done.cached_tokens
        missed = cached is None or cached < 0.9 * min(old.tokens or 1, new.tokens or 1) - 8
        for (place, ours), (before, theirs) in zip(new.pieces, old.pieces, strict=False):
            if (place, ours) != (before, theirs) and not (ours.startswith(theirs) and before == old.pieces[-1][0]):
                at = shared(ours, theirs)
                was, now = (text[max(0, at - _AROUND) : at + _AROUND] for text in (theirs, ours))
                where = f"{place} differs from the request before at character {at}"
                return Compared(where, f": {was!r} became {now!r}") if missed else Compared()
        grew = (
            new.least > old.least + 8
            and not old.reasons
            and not (request.verbatim and request.verbatim.body.get("suffix"))
        )
        if old.tokens and new.tokens and new.tokens <= old.tokens and grew:
            growth = (
                f"The conversation grew, but the tokens that the server read went from {old.tokens:,} to {new.tokens:,}"
            )
            return Compared(unread=growth)
        return Compared(
            "the request only adds to the one before, so the server let its cache go"
            if missed and cached is not None
            else None
        )
