"""Which conversation a request belongs to, and which earlier request it follows.

Nothing in a request says so. Clients take turns, and send requests on the side for titles and summaries.
"""

import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokenglass.diagnostics.detectors.reply.call_loop import signature
from tokenglass.diagnostics.detectors.reply.truncation import least_tokens
from tokenglass.engine import Message, Reply, Request
from tokenglass.engine.text.parser import split

_REMEMBERED_REQUESTS = 32
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d]+")
_ALIKE_SHARE = 0.5  # of their distinct words, which two versions of one text have in common
_COMPARED_CHARACTERS = 20_000
_LEAST_TELLING_REPLY = 24  # characters; any conversation may have an "Ok."


class Section(NamedTuple):
    """A message or the list of tools, as a stretch of a prompt."""

    label: str
    text: str


@dataclass
class PastRequest:
    """What is remembered of a request."""

    path: str
    model: str | None
    sections: list[Section]  # in the order of a prompt
    system: str
    turns: list[str]  # the other messages
    said: set[str]  # what the assistant says and calls in those
    least_tokens: int  # that its messages can have
    has_reasoning: bool
    context: int | None  # that it asks the server to load the model with
    options: dict[str, object]  # other things that shape its prompt, by their names in a sentence
    conversation: int = 0  # counts from 1
    reply: frozenset[str] = frozenset()  # what its reply says and calls
    read_tokens: int | None = None  # by the server's count

    @classmethod
    def of(cls, request: Request) -> "PastRequest":
        assert request.verbatim
        messages = request.messages
        settings = request.settings
        return cls(
            path=request.verbatim.path,
            model=settings.model,
            sections=_sections(request),
            system="\n".join(message.content for message in messages[:1] if message.role == "system"),
            turns=[_message_text(message) for message in messages if message.role != "system"],
            said={saying for message in messages if message.role == "assistant" for saying in _sayings(message)},
            least_tokens=least_tokens(messages),
            has_reasoning=any(split(message.parts).reasoning for message in messages),
            context=settings.context,
            options={
                "the tool choice": settings.tool_choice == "none",
                "the reasoning switch": (settings.thinking, settings.chat_template_kwargs),
            },
        )

    def take_reply(self, reply: Reply) -> None:
        self.reply = frozenset(_sayings(reply))
        self.read_tokens = reply.prompt_tokens

    @cached_property
    def system_words(self) -> set[str]:
        return _words(self.system)

    @cached_property
    def opening_words(self) -> set[str]:
        return _words(self.turns[0] if self.turns else "")


class Conversations:
    """The latest requests that passed through the tap."""

    def __init__(self) -> None:
        self._recent: deque[PastRequest] = deque(maxlen=_REMEMBERED_REQUESTS)
        self._count = 0

    def predecessor(self, new: PastRequest) -> PastRequest | None:
        """The request before in the same conversation: the latest of those that share the most with it."""
        texts = {section.text for section in new.sections}

        def shared_sections(old: PastRequest) -> int:
            return sum(section.text in texts for section in old.sections)

        latest_first = [old for old in reversed(self._recent) if _goes_on_from(old, new)]
        return max(latest_first, key=shared_sections, default=None)

    def add(self, new: PastRequest) -> PastRequest | None:
        """Remember a request and give it its conversation. Returns its predecessor."""
        old = self.predecessor(new)
        if old is None:
            self._count += 1
        new.conversation = old.conversation if old else self._count
        self._recent.append(new)
        return old


def _goes_on_from(old: PastRequest, new: PastRequest) -> bool:
    """Whether a request has the earlier one's reply or its last message, under much the same system prompt."""
    if (old.path, old.model) != (new.path, new.model) or not old.turns or not new.turns:
        return False
    if not _are_alike(old.system_words, new.system_words):
        return False
    opens_alike = _are_alike(old.opening_words, new.opening_words)
    heard = old.reply & new.said
    has_grown = len(new.turns) > len(old.turns)  # a prompt of fixed examples has their answers, and does not grow
    if heard and ((opens_alike and has_grown) or max(map(len, heard - old.said), default=0) >= _LEAST_TELLING_REPLY):
        return True
    is_one_growing_text = len(old.turns) == 1 and new.turns[0].startswith(old.turns[0])  # as a raw prompt is
    return is_one_growing_text or (opens_alike and old.turns[-1] in new.turns)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text[:_COMPARED_CHARACTERS]))


def _are_alike(first: set[str], second: set[str]) -> bool:
    return len(first & second) >= _ALIKE_SHARE * len(first | second)


def _sayings(reply: Message | Reply) -> list[str]:
    """An answer and each of its calls, in a form that stays the same when a client sends them back."""
    answer = split(reply.parts).answer.strip()
    calls = [f"{name}({arguments})" for name, arguments in signature(reply.calls)]
    return [answer, *calls] if answer else calls


def _sections(request: Request) -> list[Section]:
    """A request's messages, with its tools after the system prompt."""
    messages = request.messages
    sections = [
        Section(f"message {number} ({message.role})", _message_text(message))
        for number, message in enumerate(messages, 1)
    ]
    tools_index = 1 if messages and messages[0].role == "system" else 0
    sections.insert(tools_index, Section("the tools", request.settings.tools or ""))
    return sections


def _message_text(message: Message) -> str:
    images = "".join(f"[image {image.digest[:8]}]" for image in message.images)
    calls = "".join(f"\n{call.name}({call.arguments})" for call in message.calls)
    return images + message.content + calls
