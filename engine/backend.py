"""What a local engine and an endpoint have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self, TypeVar, TypeVarTuple

from tokenglass.configs import InputError, Settings
from tokenglass.engine.events import Event, Loaded
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Cancellation, Image, Message, Request
from tokenglass.engine.text.preview import Preview

Listener = Callable[[Event], object]
Events = Generator[Event, None, None]
Arguments = TypeVarTuple("Arguments")
Value = TypeVar("Value")


def ignore(event: Event) -> None:
    """The listener of a caller that wants only the result."""


class Backend(ABC):
    """One call runs at a time. Only `cancel`, `kill` and `close` may come from another thread.

    `settings` is for the calls that bring none. A cancelled call that is not a reply raises Interrupted.
    """

    remote = False
    interval = 0.1  # most seconds between groups of events; the times inside them are exact

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        self.settings = (settings or Settings()).changed(values)
        self._running: list[Cancellation] = []

    @abstractmethod
    def load(self, listener: Listener = ignore, settings: Settings | None = None) -> Loaded:
        """Get ready now. Requests do this by themselves when they need to."""

    @abstractmethod
    def reset(self) -> None:
        """Forget everything cached."""

    @abstractmethod
    def close(self) -> None:
        """Release the model or the connection. A later call opens it again."""

    @abstractmethod
    def generate(self, request: Request) -> Events:
        """The events of one reply, ending with Done."""

    def stream(self, prompt: str | Sequence[Message], **values: Any) -> Events:
        """`generate` for one user message or a conversation, with settings changed for this reply."""
        messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
        if not all(isinstance(message, Message) for message in messages):
            raise InputError("a prompt is a text or a list of Message(role, content)")
        return self.generate(Request(messages, self.settings.changed(values)))

    def chat(self, prompt: str | Sequence[Message], **values: Any) -> Reply:
        """`stream`, gathered into a whole reply."""
        reply = Reply()
        with closing(self.stream(prompt, **values)) as events:
            for event in events:
                reply.add(event)
        return reply

    def count(self, text: str, settings: Settings | None = None) -> int | None:
        """Tokens in a text, without the template's. None if that cannot be known."""
        return None

    def show(self, images: Iterable[Image]) -> None:
        """Make images known to later calls that have only their ids, as a replay does."""
        return None

    def preview(self, request: Request) -> Preview:
        raise InputError("the prompt is unavailable: an endpoint renders it itself")

    def call(
        self, job: Callable[[Any, *Arguments], Value], *arguments: *Arguments, listener: Listener = ignore
    ) -> Value:
        """Run `job(lab, *arguments)` beside the model. `engine/job.py` says how to name a job without importing it."""
        raise InputError("this needs a local model; for an endpoint, use `doctor --url` with --reference")

    @property
    def pid(self) -> int | None:
        """The worker's process id, while one runs."""
        return None

    def device_memory(self) -> dict[str, tuple[int, int]]:
        """Free and total bytes, now, of each device in use."""
        return {}

    @contextmanager
    def cancellable(self) -> Iterator[Cancellation]:
        """For one call, or for work that spans several: `cancel` sets what this yields."""
        self._running.append(own := Cancellation())
        try:
            yield own
        finally:
            self._running.remove(own)

    def cancel(self) -> None:
        """Stop the running call, and no later one. A reply then ends with finish_reason "cancelled"."""
        for each in self._running[:]:
            each.cancel()

    def kill(self) -> None:
        """End a call that does not answer `cancel`, at the price of loading the model again."""
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
