"""Letting a context grow with its conversation, when -c does not fix its size."""

from collections import Counter
from functools import cached_property

from tokenglass.configs import Settings
from tokenglass.engine.errors import ContextBound
from tokenglass.engine.native import hardware
from tokenglass.engine.native.context import CONTEXT_PADDING
from tokenglass.engine.system.machine import free_memory, usable
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.sequence import Sequence

_HOST = "CPU"


def _rough_costs(sequences: list[Sequence]) -> Counter[str]:
    """Bytes per token on each device, as if every buffer grew with the context. The host also pays for a copy."""
    costs = Counter[str]()
    for sequence in sequences:
        for memory in sequence.memory:
            costs[memory.device] += (memory.cache + memory.compute) // sequence.size
            costs[_HOST] += memory.cache // sequence.size
    return costs


class Growth:
    """Doubles a sequence's context as needed, up to `limit`. No layer leaves its device for that.

    The limit is set when the context opens. It falls if memory turns out to be gone, and never rises: old turns are
    dropped against it, and each change of that cut would cost a prefill.
    """

    def __init__(self, sequence: Sequence, settings: Settings, draft: Sequence | None = None) -> None:
        self._sequence = sequence
        self._sequences = [sequence, draft] if draft else [sequence]
        self._settings = settings
        self._longest = sequence.size  # what the model allows, whatever the memory
        self.limit = sequence.size
        if settings.context is None:
            self._begin_past_long_rope()
            self._longest = self._longest_valid()
            self.limit = self._affordable(self._longest)

    @property
    def bound(self) -> ContextBound:
        """What keeps the limit from being higher."""
        if self._settings.context is None and self.limit < self._longest:
            return "memory"
        if 0 < self._sequence.model.trained_context <= self.limit:
            return "training"
        return "setting"

    def make_room(self, tokens: int) -> bool:
        """Grow until the context holds this many tokens. False if it cannot."""
        size = self._sequence.size
        if tokens <= size:
            return True
        if tokens > self.limit:
            return False
        while size < tokens:
            size *= 2
        wanted = min(size, self.limit)
        affordable = self._affordable(wanted)
        if affordable > self._sequence.size:
            self._resize(affordable)
        if self._smallest_size < wanted:
            self.limit = self._smallest_size
        return tokens <= self.limit

    @property
    def _smallest_size(self) -> int:
        return min(sequence.size for sequence in self._sequences)

    def _resize(self, size: int) -> None:
        for sequence in reversed(self._sequences):  # the draft model first: it must never be the shorter
            sequence.resize(size)
            if sequence.size < size:
                return

    @cached_property
    def _long_rope_from(self) -> int | None:
        """The size past which llama.cpp gives a LongRoPE context other factors. Cached keys are not valid across it."""
        header = self._sequence.model.header
        if not any("rope_factors_long" in tensor.name for tensor in header.tensors):
            return None
        original: int = header.get("rope.scaling.original_context_length", self._trained)
        return original

    @property
    def _trained(self) -> int:
        """The model's trained length, or the present size if llama.cpp rounded that up past it."""
        return max(self._sequence.model.trained_context, self._sequence.size)

    def _begin_past_long_rope(self) -> None:
        """Move an empty context that begins just at LongRoPE's change, as Phi-3's does, or it could never grow."""
        size = self._sequence.size
        if size == self._long_rope_from and size < self._trained:
            self._resize(size + CONTEXT_PADDING)

    def _longest_valid(self) -> int:
        """The largest size at which the keys that are cached now would still be right."""
        if self._long_rope_from is None or self._sequence.size > self._long_rope_from:
            return self._trained
        return self._long_rope_from // CONTEXT_PADDING * CONTEXT_PADDING

    def _affordable(self, wanted: int) -> int:
        """The largest context up to `wanted` that fits in the memory which is free now."""
        if wanted <= self._sequence.size:
            return self._sequence.size
        # An estimate costs a second reading of the model's file, so it is made only when the rough bound falls short.
        fitting = self._fitting(_rough_costs(self._sequences))
        if fitting < wanted:
            drafts = self._sequences[1:]
            fitting = self._fitting(self._estimated_costs + _rough_costs(drafts))
        return min(wanted, fitting)

    def _fitting(self, bytes_per_token: Counter[str]) -> int:
        """The largest context that free memory holds at these costs."""
        room = self._room()
        tokens_by_device = [room[device] // cost for device, cost in bytes_per_token.items() if cost]
        more_tokens = max(0, min(tokens_by_device, default=self._longest))
        return self._sequence.size + more_tokens // CONTEXT_PADDING * CONTEXT_PADDING

    def _room(self) -> dict[str, int]:
        """The free bytes of each device. The host also needs room for the copy of the cache that a move makes."""
        devices = hardware.refreshed(self._sequence.model.devices)
        room = {device.name: usable(device.free) for device in devices}
        room[_HOST] = usable(free_memory())
        for sequence in self._sequences:
            room[_HOST] -= sum(memory.cache for memory in sequence.memory)
            if self._settings.mmap and not self._settings.mlock:  # the system counts mapped weights as free
                room[_HOST] -= sequence.memory[0].weights
        return room

    @cached_property
    def _estimated_costs(self) -> Counter[str]:
        """Bytes per token on each device, as estimated. A sliding window and a recurrent state do not grow."""
        sequence = self._sequence
        model = sequence.model
        size = max(min(self._longest, offload.LONGEST_ESTIMATE), 2 * sequence.size)
        layers = offload.obtained(model, self._settings).layers
        estimate = offload.estimate(model.header, model.devices, layers, self._settings.changed(context=size))
        costs = Counter[str]()
        for present, grown in zip(sequence.memory, estimate.memory, strict=True):
            cache = max(0, grown.cache - present.cache) // (size - sequence.size)
            compute = max(0, grown.compute - present.compute) // (size - sequence.size)
            costs[present.device] += cache + compute
            costs[_HOST] += cache
        return costs
