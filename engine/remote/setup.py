"""How a server runs its model. A comparison with the server is fair only if it shares this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokenglass.engine.remote.apis.api import Record


class Adapter(NamedTuple):
    """A LoRA that a server applies."""

    name: str  # of its file, without the folder
    scale: float
    file: Path | None  # if it is on this machine


@dataclass
class ServerSetup:
    """What a server tells of how it answers one request. None stands for what it does not tell."""

    # Its defaults, by the setting's name. A sampler that Tokenglass lacks goes by its field's name.
    sampling: dict[str, Any] = field(default_factory=dict)
    adapters: list[Adapter] | None = None
    without_adapters: Record | None = None  # the fields that turn them off for one request
    # The settings in its command line that change what the model computes: overrides, RoPE and cache types.
    runtime: dict[str, Any] | None = None
    unmatched_flags: list[str] = field(default_factory=list)  # these change its replies, and have no setting here
    wants_key: bool = False  # it would have told more with a key
    parameters: int | None = None  # how many weights its model has
