"""What a local engine and an endpoint have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self, TypeVar, TypeVarTuple

from tokenglass.configs import InputError, Settings
from tokenglass.engine.events import Event, Loaded
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Cancellation, Request
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.preview import Preview

Listener = Callable[[Event], object]  # is given each event of a call as it comes
Events = Generator[Event, None, None]
Arguments = TypeVarTuple("Arguments")
Value = TypeVar("Value")


def ignore(event: Event) -> None:
    """The listener of a caller that wants only the result."""


class Backend(ABC):
    """A model that answers requests: a local Engine, or an Endpoint for a server.

    One call runs at a time. Only `cancel`, `kill` and `close` may come from another thread. A cancelled call that is
    not a reply raises Interrupted. `settings`, changed by any keyword arguments, is for the calls that bring none.
    """

    remote = False  # the model runs on a server
    interval = 0.1  # the most seconds between two groups of events; the times inside a group are exact

    def __init__(self, settings: Settings | None = None, **values: Any) -> None:
        self.settings = (settings or Settings()).changed(values)
        self._cancellations: list[Cancellation] = []  # of the work that is under way

    @abstractmethod
    def load(self, listener: Listener = ignore, settings: Settings | None = None) -> Loaded:
        """Load the model, or connect to the server, now. A request does this by itself when it needs to."""

    @abstractmethod
    def reset(self) -> None:
        """Forget everything that is cached."""

    @abstractmethod
    def close(self) -> None:
        """Release the model or the connection. A later call opens it again."""

    @abstractmethod
    def generate(self, request: Request) -> Events:
        """Yield the events of one reply, ending with Done."""

    def stream(self, prompt: str | Sequence[Message], **values: Any) -> Events:
        """Like `generate`, for one user's message or a conversation. `values` changes settings for this reply."""
        messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
        if not all(isinstance(message, Message) for message in messages):
            raise InputError("a prompt is a text or a list of Message(role, content)")
        return self.generate(Request(messages, self.settings.changed(values)))

    def chat(self, prompt: str | Sequence[Message], **values: Any) -> Reply:
        """Like `stream`, but wait for the whole reply and return it."""
        reply = Reply()
        with closing(self.stream(prompt, **values)) as events:
            for event in events:
                reply.add(event)
        return reply

    def count(self, text: str, settings: Settings | None = None) -> int | None:
        """Count the tokens in a text, without the template's. The result is None if that cannot be known."""
        return None

    def add_images(self, images: Iterable[Image]) -> None:
        """Make images known to later calls that have only their ids, as a replay does."""
        return None

    def preview(self, request: Request) -> Preview:
        """The exact prompt that this request would send, with its special and cached parts."""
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
        """The free and the total bytes that each device in use has at this moment."""
        return {}

    @contextmanager
    def cancellable(self) -> Iterator[Cancellation]:
        """Yield a Cancellation that `cancel` sets during the block, which may be one call or span several."""
        cancellation = Cancellation()
        self._cancellations.append(cancellation)
        try:
            yield cancellation
        finally:
            self._cancellations.remove(cancellation)

    def cancel(self) -> None:
        """Stop the running call, and no later one. A reply then ends with finish_reason "cancelled"."""
        for cancellation in self._cancellations.copy():  # the work may end on its own thread meanwhile
            cancellation.cancel()

    def kill(self) -> None:
        """End a call that does not answer `cancel`, at the price of loading the model again."""
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
