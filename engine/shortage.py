"""A lack of memory, and the changes that would end it."""

from dataclasses import dataclass
from typing import Any

from tokenglass.configs import size
from tokenglass.engine.events import Offload


@dataclass(frozen=True)
class Remedy:
    settings: dict[str, Any]  # by name
    flags: str  # the same, for a command line


@dataclass(frozen=True)
class Shortage:
    device: str
    needed: int
    free: int
    weights: int  # the part of `needed` that no context changes
    remedies: list[Remedy]  # each is enough by itself

    def __str__(self) -> str:
        return f"it needs {size(self.needed)} on {self.device}, which has {size(self.free)} free; {self.advice}"

    @property
    def advice(self) -> str:
        if self.remedies:
            return f"{' or '.join(remedy.flags for remedy in self.remedies)} would fit"
        return f"its weights alone take {size(self.weights)} there, so try a smaller model or quantisation"


@dataclass(frozen=True)
class Fit:
    """What a model is for, and llama.cpp's estimate for it. A file that is no model by itself has none."""

    kind: str
    fits: bool | None = None
    needed: int | None = None  # bytes, over all devices
    context: int | None = None  # that the estimate is for
    offload: Offload | None = None  # if there is a device
