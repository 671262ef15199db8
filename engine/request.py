"""What is asked of a model, and the means to cancel it."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tokenglass.configs import Settings
from tokenglass.configs.schema import Advice
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Exchange, Step
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.message import Message

_RANDOM_SEEDS = 2**31


class Cancellation:
    """The signal that one piece of work is to stop.

    It takes no lock, so any thread or a signal handler may cancel, before the work begins or while it runs.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self._actions: list[Callable[[], None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Cross the pipe as a new one. The worker hears of a cancel by its job's number instead."""
        return Cancellation, ()

    def cancel(self) -> None:
        self.cancelled = True
        for action in self._actions.copy():  # another thread may add or remove one meanwhile
            action()

    def check(self) -> None:
        """Raise Interrupted if the work has been cancelled."""
        if self.cancelled:
            raise Interrupted

    @contextmanager
    def on_cancel(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` on a cancel during the block, or at once if one has already come."""
        self._actions.append(action)
        try:
            if self.cancelled:
                action()
            yield
        finally:
            self._actions.remove(action)


@dataclass
class Request:
    """All that decides one reply. Most requests have only messages and settings."""

    messages: list[Message]
    settings: Settings

    # To continue a reply: the text that it starts with, or exactly its tokens, which take precedence.
    prefix: str = ""
    prefix_ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] | None = None  # the whole prompt as tokens, instead of messages

    # To replay a local trace, so that the request meets the state that it met then: the calls to make first on a new
    # context, and how many of their tokens to keep.
    history: list[Step] | None = None
    cached: int = 0

    stream: bool = True  # for a server: ask for chunks
    scored: bool = True  # for a server: ask for logprobs, which cost it time
    extra: dict[str, Any] | None = None  # for a server: further fields of the body, as they are
    cancellation: Cancellation = field(default_factory=Cancellation, compare=False, repr=False)
    boundaries: list[int] | None = None  # for a local replay: the positions at which the trace made checkpoints
    conversation: str | None = None  # the id of the saved conversation, for which a local engine may keep a disk cache
    verbatim: Exchange | None = None  # for a server: send this as it is; the other fields only say what it asks for
    moves: list[int] = field(default_factory=list)  # for a local replay: the positions at which the context grew
    unchecked: list[str] = field(default_factory=list)  # a sentence for each part of `verbatim` that no check can use

    @property
    def images(self) -> list[Image]:
        images = []
        for message in self.messages:
            images += message.images
        return images

    @property
    def _opens_with_system(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "system"

    def advised(self, advice: Advice) -> "Request":
        """The request with the model's own defaults. Its system prompt is only for a chat that brings none."""
        applicable = dict(advice)
        if self.settings.raw or self._opens_with_system:
            applicable.pop("system", None)
        if not applicable:
            return self
        return replace(self, settings=self.settings.advised(applicable))

    def with_system(self) -> list[Message]:
        """The messages, led by the system setting if there is one. That replaces a system message of their own."""
        if not self.settings.system:
            return self.messages
        rest = self.messages[1:] if self._opens_with_system else self.messages
        return [Message("system", self.settings.system), *rest]


def choose_seed(settings: Settings) -> int:
    """The seed that the settings give, or else a random one, so that every reply can be made again."""
    if settings.seed is None or settings.seed == -1:
        return secrets.randbelow(_RANDOM_SEEDS)
    return settings.seed
