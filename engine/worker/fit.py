"""Whether a configuration fits in this machine's memory, and what would."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings, size
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.context import CONTEXT_PADDING, context_size
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.shortage import Remedy, Shortage
from tokenglass.engine.system.machine import free_memory, free_swap, usable
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.companions import PROJECTOR, Companions
from tokenglass.engine.worker.offload import LONGEST_ESTIMATE

Needs = dict[str, int]  # bytes, by device

_HOST = "CPU"
_SMALLER_CACHES = ("q8_0", "q4_0")
_USUAL_MICRO_BATCH = 512
_STEP_DOWN = 0.9  # of a context that turns out too large


class Planner:
    """Estimates for one model with `layers` offloaded to `devices`, set against the memory that is free now.

    The needs include those of the `companions`, at the size that they were planned for.
    """

    def __init__(
        self,
        header: Header,
        devices: list[Device],
        layers: int,
        settings: Settings,
        companions: Companions | None = None,
    ) -> None:
        self._header = header
        self._companions = companions or Companions()
        self._devices = self._companions.room_left(devices)
        self._layers = layers
        self.context = context_size(header.get("context_length"), settings)
        self._settings = settings
        self.free = {_HOST: free_memory()} | {device.name: device.free for device in devices}

    def needs(self, **changes: Any) -> Needs:
        """What each device needs after these changes to the settings."""
        context = changes.pop("context", self.context)
        if context <= LONGEST_ESTIMATE:
            layers = changes.pop("gpu_layers", self._layers)
            settings = self._settings.changed(changes, context=context)
            estimate = offload.estimate(self._header, self._devices, layers, settings)
            return self._companions.added_to(estimate.memory)
        step = LONGEST_ESTIMATE // 2
        short = self.needs(**changes, context=LONGEST_ESTIMATE - step)
        long = self.needs(**changes, context=LONGEST_ESTIMATE)
        steps = (context - LONGEST_ESTIMATE) / step
        return {device: round(long[device] + steps * (long[device] - short[device])) for device in long}

    def shortage(self, needs: Needs) -> Shortage | None:
        """The first device that lacks the memory for these needs, if any does."""
        for device, needed in needs.items():
            if needed > self.free[device]:
                return Shortage(device, needed, self.free[device], self.weights(device), self.remedies(needs))
        return None

    def remedies(self, needs: Needs) -> list[Remedy]:
        """Changes after which it fits, with a reserve. `needs` is what it takes now."""
        candidates = [
            *self._smaller_context(needs),
            *self._smaller_cache(),
            *self._smaller_batch(),
            *self._fewer_layers(),
        ]
        return [Remedy(changes, " ".join(map(_as_flag, changes, changes.values()))) for changes in candidates]

    def _fits(self, **changes: Any) -> bool:
        with suppress(InputError):  # not every model takes every cache type
            return all(needed <= usable(self.free[device]) for device, needed in self.needs(**changes).items())
        return False

    def weights(self, device: str) -> int:
        settings = self._settings.changed(context=CONTEXT_PADDING)
        estimate = offload.estimate(self._header, self._devices, self._layers, settings)
        return sum(memory.weights for memory in estimate.memory if memory.device == device)

    def _smaller_context(self, needs: Needs) -> Iterator[dict[str, Any]]:
        """Start where a straight line from the smallest context meets the limit. A sliding window bends that line."""
        if not self._fits(context=CONTEXT_PADDING):
            return
        least = self.needs(context=CONTEXT_PADDING)
        shares = [
            (usable(self.free[device]) - least[device]) / (needs[device] - least[device])
            for device in needs
            if needs[device] > least[device]
        ]
        tokens = min([*shares, 1]) * self.context
        while tokens > CONTEXT_PADDING and not self._fits(context=_padded(tokens)):
            tokens *= _STEP_DOWN
        yield {"context": _padded(tokens)}

    def _smaller_cache(self) -> Iterator[dict[str, Any]]:
        for cache_type in _SMALLER_CACHES:
            changes = {"cache_type_k": cache_type, "cache_type_v": cache_type}
            if self._settings.flash_attn == "off":
                changes["flash_attn"] = "on"
            if self._fits(**changes):
                yield changes
                return

    def _smaller_batch(self) -> Iterator[dict[str, Any]]:
        if PROJECTOR in self._companions.memory:  # an image may need the larger one
            return
        if (self._settings.ubatch or 0) > _USUAL_MICRO_BATCH and self._fits(ubatch=_USUAL_MICRO_BATCH):
            yield {"ubatch": _USUAL_MICRO_BATCH}

    def _fewer_layers(self) -> Iterator[dict[str, Any]]:
        if self._devices:
            layers = offload.fitting_layers(self._header, self._devices, self._settings)
            if layers != self._layers and self._fits(gpu_layers=layers):
                yield {"gpu_layers": layers}


def _padded(tokens: float) -> int:
    return max(1, int(tokens) // CONTEXT_PADDING) * CONTEXT_PADDING


def _as_flag(name: str, value: Any) -> str:
    return SPECS[name].as_flag(value)


def why_cache_cannot_fit(header: Header, devices: list[Device], layers: int, settings: Settings) -> str | None:
    """Why the context cannot fit in this machine's memory, or None if it can.

    The system would kill the process, not refuse it. Mapped weights can give way, so they do not count.
    """
    cache = offload.estimate(header, devices, layers, settings).memory[0].cache
    if cache <= free_memory() + free_swap():
        return None
    planner = Planner(header, devices, layers, settings)
    return f"a context of {planner.context} takes {size(cache)} of cache: {planner.shortage(planner.needs())}"


def what_fits(header: Header, devices: list[Device], settings: Settings, companions: Companions) -> str:
    """Advice after a failed allocation."""
    layers = offload.wanted_layers(header, companions.room_left(devices), settings)
    planner = Planner(header, devices, layers, settings, companions)
    needs = planner.needs()
    shortage = planner.shortage(needs)
    if shortage:
        return str(shortage)
    free = ", ".join(f"{device} has {size(free)} free" for device, free in planner.free.items())
    return (
        f"{free}, which should be enough: look for a limit or another user of the memory, or try a smaller -c or -ngl"
    )
