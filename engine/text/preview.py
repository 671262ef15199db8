"""The prompt that a request would send, in a form for showing."""

from dataclasses import dataclass


@dataclass
class Span:
    """A stretch of the prompt's text that is shown in one style."""

    text: str
    special: bool  # it is one control token
    cached: bool  # the cache already holds it


@dataclass
class Preview:
    """A prompt's text, and how much of the context it takes."""

    spans: list[Span]
    tokens: int
    cached: int  # how many of the tokens the cache already holds
    dropped: int  # old messages that no longer fit
    capacity: int  # of the context, in tokens

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


@dataclass
class MessageUse:
    """The tokens of one message of a prompt."""

    text: int  # without its files
    files: list[int]
    images: list[int]

    @property
    def total(self) -> int:
        return self.text + sum(self.files) + sum(self.images)


@dataclass
class ContextUse:
    """What fills the context, in tokens."""

    total: int
    capacity: int
    system: int
    tools: int
    messages: list[MessageUse]  # after the system prompt and the dropped ones
    dropped: int

    @property
    def template(self) -> int:
        """What the chat template adds: its markers, and any system prompt of its own."""
        return max(0, self.total - self.system - self.tools - sum(message.total for message in self.messages))
