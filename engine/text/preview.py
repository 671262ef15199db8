"""The prompt that a request would send, for showing."""

from dataclasses import dataclass


@dataclass
class Span:
    text: str
    special: bool  # one control token
    cached: bool


@dataclass
class Preview:
    spans: list[Span]
    tokens: int
    cached: int
    dropped: int  # old messages that no longer fit
    capacity: int
