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
