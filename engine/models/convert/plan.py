"""What an architecture tells the converter: its metadata, and where each GGUF tensor comes from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

Floats = NDArray[np.float32]
Metadata = dict[str, str | bool | int | float | list[str] | list[int] | list[float]]

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Layers = Annotated[int, Field(gt=0, le=512)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


class Inexact(Exception):
    """Why a checkpoint cannot be converted exactly."""


@dataclass(frozen=True)
class Weight:
    source: str  # its name in the checkpoint
    shape: tuple[int, ...]
    transform: Callable[[Floats], Floats] | None = None
    full_precision: bool = False


@dataclass(frozen=True)
class Plan:
    architecture: str
    vocab_size: int
    metadata: Metadata
    weights: dict[str, Weight]  # by GGUF name
    unused: str  # a pattern for the checkpoint's tensors that play no part in inference
    computed: dict[str, Floats] = field(default_factory=dict)
