"""One request against the one before it: why a server's prompt cache missed, and whether its prompt stopped growing."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tokenglass.diagnostics.detectors.reply.truncation import least_tokens
from tokenglass.engine import Message, Request
from tokenglass.engine.events import Done
from tokenglass.engine.text.parser import split
from tokenglass.engine.text.prefix import common_prefix_length

_REMEMBERED_REQUESTS = 32
_EXCERPT_RADIUS = 24  # characters on each side of a difference
# The cache has missed if it served less than this share of the shorter of two prompts, less the slack.
_HIT_SHARE = 0.9
_HIT_SLACK_TOKENS = 8
_CLEAR_GROWTH_TOKENS = 8  # a conversation has grown if it gained more than this


@dataclass
class HistoryEvidence:
    """What the request before shows about a request."""

    miss: str | None = None  # why the cache missed, without the conversation's text
    excerpt: str = ""  # the text around the difference, to follow `miss`
    truncation: str | None = None  # the sign that the server read only part of the prompt


class _Section(NamedTuple):
    """A message or the list of tools, as a stretch of a prompt."""

    label: str
    text: str


@dataclass
class _PastRequest:
    path: str
    model: str | None
    sections: list[_Section]  # in the order of a prompt
    least_tokens: int  # that its messages can have
    has_reasoning: bool
    read_tokens: int | None  # by the server's count


class RequestHistory:
    """The latest requests that passed through the tap."""

    def __init__(self) -> None:
        self._recent: deque[_PastRequest] = deque(maxlen=_REMEMBERED_REQUESTS)

    def add(self, path: str, request: Request, done: Done) -> HistoryEvidence:
        """Remember a request, and compare it with the one before it."""
        new = _PastRequest(
            path=path,
            model=request.settings.model,
            sections=_sections(request),
            least_tokens=least_tokens(request.messages),
            has_reasoning=any(split(message.parts).reasoning for message in request.messages),
            read_tokens=done.prompt_tokens,
        )
        old = self._predecessor(new)
        self._recent.append(new)
        if old is None:
            return HistoryEvidence()

        cached = done.cached_tokens
        may_have_missed = cached is None or cached < _least_for_a_hit(old, new)
        difference = _first_difference(old, new)
        if difference:
            return difference if may_have_missed else HistoryEvidence()
        if _stopped_growing(old, new) and not _fills_in_the_middle(request):
            counts = f"from {old.read_tokens:,} to {new.read_tokens:,}"
            return HistoryEvidence(
                truncation=f"The conversation grew, but the tokens that the server read went {counts}"
            )
        if may_have_missed and cached is not None:
            return HistoryEvidence(miss="the request only adds to the one before, so the server let its cache go")
        return HistoryEvidence()

    def _predecessor(self, new: _PastRequest) -> _PastRequest | None:
        """The request before. Clients may take turns, so it is the latest of those that share the most messages."""
        texts = {section.text for section in new.sections}

        def shared_sections(old: _PastRequest) -> int:
            return sum(section.text in texts for section in old.sections)

        # Requests to another path or model share no cache.
        latest_first = [old for old in reversed(self._recent) if old.path == new.path and old.model == new.model]
        return max(latest_first, key=shared_sections, default=None)


def _sections(request: Request) -> list[_Section]:
    """A request's messages, with its tools after the system prompt."""
    messages = request.messages
    sections = [
        _Section(f"message {number} ({message.role})", _message_text(message))
        for number, message in enumerate(messages, 1)
    ]
    tools_index = 1 if messages and messages[0].role == "system" else 0
    sections.insert(tools_index, _Section("the tools", request.settings.tools or ""))
    return sections


def _message_text(message: Message) -> str:
    images = "".join(f"[image {image.digest[:8]}]" for image in message.images)
    calls = "".join(f"\n{call.name}({call.arguments})" for call in message.calls)
    return images + message.content + calls


def _least_for_a_hit(old: _PastRequest, new: _PastRequest) -> float:
    """The fewest cached tokens that count as a hit."""
    shorter_prompt = min(old.read_tokens or 1, new.read_tokens or 1)
    return _HIT_SHARE * shorter_prompt - _HIT_SLACK_TOKENS


def _first_difference(old: _PastRequest, new: _PastRequest) -> HistoryEvidence | None:
    """Where the new request departs from the old one. None if it only adds to it."""
    for before, after in zip(old.sections, new.sections, strict=False):
        extends_the_last = before.label == old.sections[-1].label and after.text.startswith(before.text)
        if before == after or extends_the_last:
            continue
        position = common_prefix_length(after.text, before.text)
        around = slice(max(0, position - _EXCERPT_RADIUS), position + _EXCERPT_RADIUS)
        return HistoryEvidence(
            miss=f"{after.label} differs from the request before at character {position}",
            excerpt=f": {before.text[around]!r} became {after.text[around]!r}",
        )
    return None


def _stopped_growing(old: _PastRequest, new: _PastRequest) -> bool:
    """Whether the server read no more tokens than before, though the conversation has clearly grown."""
    if not old.read_tokens or not new.read_tokens:
        return False
    if old.has_reasoning:  # a template may rightly drop that from the next prompt
        return False
    has_grown = new.least_tokens > old.least_tokens + _CLEAR_GROWTH_TOKENS
    return has_grown and new.read_tokens <= old.read_tokens


def _fills_in_the_middle(request: Request) -> bool:
    """Whether the prompt also has a suffix, which is not among the messages and may have shrunk."""
    return request.verbatim is not None and bool(request.verbatim.body.get("suffix"))
