"""What an architecture tells the converter: its metadata, and where each GGUF tensor comes from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

Floats = NDArray[np.float32]
Metadata = dict[str, str | bool | int | float | list[str] | list[int] | list[float]]

# The types of the numbers in a config.json, which is untrusted.
Size = Annotated[int, Field(gt=0, le=1 << 24)]
LayerCount = Annotated[int, Field(gt=0, le=512)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


class Inexact(Exception):
    """Why a checkpoint cannot be converted exactly."""


@dataclass(frozen=True)
class Weight:
    """Where one tensor of the GGUF comes from."""

    source: str  # its name in the checkpoint
    shape: tuple[int, ...]  # as config.json implies it
    transform: Callable[[Floats], Floats] | None = None
    full_precision: bool = False  # it stays F32, whatever the quantisation


@dataclass(frozen=True, kw_only=True)
class ConversionPlan:
    """All that a GGUF is to hold, apart from its tokenizer."""

    architecture: str
    vocab_size: int  # 0 for a projector, which has no vocabulary
    metadata: Metadata
    weights: dict[str, Weight]  # by GGUF name, in the order of the file
    unused: str  # a pattern for the checkpoint's tensors that play no part in inference
    computed: dict[str, Floats] = field(default_factory=dict)  # the tensors that the checkpoint does not have


def weight_and_bias(
    name: str, source: str, shape: tuple[int, ...], *, full_precision: bool = False
) -> dict[str, Weight]:
    """The two tensors of a module with a bias. `name` is the module's in the GGUF, and `source` in the checkpoint."""
    return {
        f"{name}.weight": Weight(f"{source}.weight", shape, full_precision=full_precision),
        f"{name}.bias": Weight(f"{source}.bias", shape[:1]),
    }
