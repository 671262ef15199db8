"""What a local engine and an endpoint have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self

from tokenglass.configs.schema import Settings
from tokenglass.engine.events import Event, Loaded
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Message, Request

Listener = Callable[[Event], object]


def ignore(event: Event) -> None:
    """The listener of a caller that wants only the result."""


class Backend(ABC):
    """One call runs at a time. Only `cancel` and `close` may come from another thread."""

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        self.settings = (settings or Settings()).changed(values)

    @abstractmethod
    def load(self, listener: Listener = ignore) -> Loaded:
        """Get ready for `self.settings`. Requests do this by themselves when they need to."""

    @abstractmethod
    def generate(self, request: Request) -> Generator[Event, None, None]:
        """The events of one reply, ending with Done. Raises InputError or EngineError."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop the running call. A reply then ends with finish_reason "cancelled"."""

    @abstractmethod
    def reset(self) -> None:
        """Forget everything cached."""

    @abstractmethod
    def close(self) -> None:
        """Release the model or the connection. A later call opens it again."""

    def stream(self, prompt: str | Sequence[Message], **values: Any) -> Generator[Event, None, None]:
        """`generate` for one user message or a conversation, with settings changed for this reply."""
        messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
        return self.generate(Request(messages, self.settings.changed(values)))

    def chat(self, prompt: str | Sequence[Message], **values: Any) -> Reply:
        """`stream`, gathered into a whole reply."""
        reply = Reply()
        for event in self.stream(prompt, **values):
            reply.add(event)
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(settings: Settings) -> Backend:
    """An endpoint if the settings have a URL, otherwise a local engine."""
    if settings.url:
        from tokenglass.engine.remote.endpoint import Endpoint

        return Endpoint(settings)
    from tokenglass.engine.local import Engine

    return Engine(settings)
