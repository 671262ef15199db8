"""What shares a model's devices: its draft model and its projector. They are planned first, and layers get the rest."""

import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenglass.configs import Settings
from tokenglass.engine.events import Memory
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.context import context_size
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.native.projector import Projector
from tokenglass.engine.system.machine import usable, with_reserve
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.model import Model
from tokenglass.engine.worker.model_draft import draft_settings

DRAFT_MODEL = "draft model"
PROJECTOR = "projector"

_HOST = "CPU"
_LARGEST_SHARE = 0.5  # of a device, for which a companion may push out layers
# Pictures in the usual shapes, larger than any projector keeps them. The shape decides how many tokens are left.
_LARGE_PICTURES = [(6000, 6000), (6000, 4800), (6000, 4500), (6000, 4000), (6400, 3600), (7000, 3000), (8000, 2000)]
_MICRO_BATCH_STEP = 256


class ProjectorNeeds(NamedTuple):
    weights: int
    compute: int
    micro_batch: int  # what holds its largest tile, if the rows of a tile all see each other; otherwise 0


@dataclass
class Companions:
    """By role, what each one takes on the device where it goes."""

    memory: dict[str, Memory] = field(default_factory=dict)
    left_on_cpu: list[str] = field(default_factory=list)  # the roles for which there was no room

    def device_for(self, role: str, devices: list[Device]) -> Device | None:
        memory = self.memory.get(role)
        return next((device for device in devices if memory and device.name == memory.device), None)

    def bytes_on(self, device_name: str) -> int:
        return sum(memory.total for memory in self.memory.values() if memory.device == device_name)

    def added_to(self, model_memory: list[Memory]) -> dict[str, int]:
        """By device, the bytes that a model and its companions take together."""
        return {memory.device: memory.total + self.bytes_on(memory.device) for memory in model_memory}

    def room_left(self, devices: list[Device]) -> list[Device]:
        """The devices, with only the memory free that the companions leave. The reserve stays as large."""
        return [self._room_left_on(device) for device in devices]

    def _room_left_on(self, device: Device) -> Device:
        taken = self.bytes_on(device.name)
        return replace(device, free=with_reserve(max(0, usable(device.free) - taken))) if taken else device


def measure_projector(header: Header, model_header: Header, settings: Settings) -> ProjectorNeeds:
    """Load a projector on the CPU for a moment, since mtmd's C API has no estimate. Raises InputError."""
    with (
        closing(Model(model_header, devices=[], layers=0, tensor_split=None, progress=None)) as model,
        closing(Projector(header.path, model, settings, device=None, warm_up=True)) as projector,
    ):
        tiles = [tile for size in _LARGE_PICTURES for tile in projector.layout(size).tiles]
        most_rows = max((tile.row_count for tile in tiles if not tile.causal), default=0)
        micro_batch = math.ceil(most_rows / _MICRO_BATCH_STEP) * _MICRO_BATCH_STEP
        return ProjectorNeeds(header.size, projector.compute_bytes, micro_batch)


def plan(
    header: Header, devices: list[Device], settings: Settings, draft: Header | None, projector: ProjectorNeeds | None
) -> Companions:
    """Put each companion whole on the device with the most room, if it can be spared. Otherwise it stays on the CPU."""
    companions = Companions()
    offloads_projector = settings.mmproj_offload and bool(devices)
    if projector:
        companions.memory[PROJECTOR] = Memory(_HOST, weights=projector.weights, compute=projector.compute)
    if projector and offloads_projector:
        # A given -ngl fixes its place: `why` tries one setting at a time, and the projector must not move with it.
        _offload(companions, PROJECTOR, header, devices, settings, always=settings.gpu_layers != "auto")
    if draft and devices and settings.gpu_layers != 0:
        companions.memory[DRAFT_MODEL] = _draft_needs(draft, header, [_roomiest(devices)], settings)
        _offload(companions, DRAFT_MODEL, header, devices, settings, always=False)
    if draft and not companions.device_for(DRAFT_MODEL, devices):
        companions.memory[DRAFT_MODEL] = _draft_needs(draft, header, [], settings)
    return companions


def _offload(
    companions: Companions, role: str, header: Header, devices: list[Device], settings: Settings, *, always: bool
) -> None:
    """Move a companion from the CPU to a device, or else note that it was left."""
    memory = companions.memory[role]
    device = _roomiest(companions.room_left(devices))
    memory.device = device.name
    takes_a_fair_share = settings.gpu_layers == "auto" and memory.total <= _LARGEST_SHARE * usable(device.free)
    if not (always or takes_a_fair_share or _layers_fit(header, companions.room_left(devices), settings)):
        memory.device = _HOST
        companions.left_on_cpu.append(role)


def _roomiest(devices: list[Device]) -> Device:
    """A device of this machine comes before one across the network."""
    return max(devices, key=lambda device: (device.backend != "RPC", device.free))


def _layers_fit(header: Header, devices: list[Device], settings: Settings) -> bool:
    """Whether all the layers that -ngl asks for fit."""
    layers = offload.as_count(settings.gpu_layers, offload.layer_count(header))
    return all(device.free for device in devices) and offload.fits(header, devices, layers, settings)


def _draft_needs(draft: Header, target: Header, devices: list[Device], settings: Settings) -> Memory:
    """What a draft model takes on one device, or on the CPU if none is given, with a context like its target's."""
    context = context_size(target.get("context_length"), settings)
    estimate = offload.estimate(draft, devices, offload.layer_count(draft), draft_settings(settings, context))
    return replace(estimate.memory[-1], device=_HOST)  # until it is offloaded
