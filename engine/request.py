"""What is asked of a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tokenglass.configs import Settings
from tokenglass.configs.schema import Advice
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Exchange, Step
from tokenglass.engine.text.images import Image, read_image
from tokenglass.engine.text.message import PROMPT_LIMIT, ROLES, Message
from tokenglass.engine.text.requests import read_messages

__all__ = ["PROMPT_LIMIT", "ROLES", "Cancellation", "Image", "Message", "Request", "read_image", "read_messages"]


class Cancellation:
    """It takes no lock, so any thread or a signal handler may cancel, before the work begins or while it runs."""

    def __init__(self) -> None:
        self.cancelled, self._actions = False, list[Callable[[], None]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cancellation, ()  # the worker hears of a cancel by its job's number

    def cancel(self) -> None:
        self.cancelled = True
        for action in self._actions[:]:
            action()

    def check(self) -> None:
        if self.cancelled:
            raise Interrupted

    @contextmanager
    def calling(self, action: Callable[[], None]) -> Iterator[None]:
        self._actions.append(action)
        try:
            if self.cancelled:
                action()
            yield
        finally:
            self._actions.remove(action)


@dataclass
class Request:
    messages: list[Message]
    settings: Settings
    prefix: str = ""  # continue a reply that starts with this text...
    prefix_ids: list[int] = field(default_factory=list)  # ...or with exactly these tokens, which take precedence
    prompt_ids: list[int] | None = None  # the whole prompt as tokens, instead of messages
    history: list[Step] | None = None  # local: first make a trace's calls on a new context...
    cached: int = 0  # ...and keep this many tokens, so that the request meets the state that it met then
    stream: bool = True  # endpoint: ask for chunks
    scored: bool = True  # endpoint: ask for logprobs, which cost the server time
    extra: dict[str, Any] | None = None  # endpoint: fields for the body, as they are
    cancellation: Cancellation = field(default_factory=Cancellation, compare=False, repr=False)
    boundaries: list[int] | None = None  # local: where to make checkpoints, as a trace has them
    conversation: str | None = None  # local: the saved conversation, for which the engine may keep work on disk
    verbatim: Exchange | None = None  # endpoint: send this as it is; the other fields only say what it asks for
    moves: list[int] = field(default_factory=list)  # local: the positions at which a trace's context grew
    unchecked: list[str] = field(default_factory=list)  # a sentence for each part of `verbatim` that no check can use

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    def advised(self, advice: Advice) -> "Request":
        """With the model's own defaults. Its system prompt is for a chat that brings none."""
        own = self.settings.raw or any(message.role == "system" for message in self.messages[:1])
        taken = {name: each for name, each in advice.items() if not (own and name == "system")}
        return replace(self, settings=self.settings.advised(taken)) if taken else self

    def with_system(self) -> list[Message]:
        """The messages, led by the system setting if there is one."""
        if not self.settings.system:
            return self.messages
        rest = self.messages[1:] if self.messages and self.messages[0].role == "system" else self.messages
        return [Message("system", self.settings.system), *rest]
