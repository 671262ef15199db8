"""Letting a context grow with its conversation, when -c does not fix its size."""

from collections import Counter
from functools import cached_property

from tokenglass.configs import Settings
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.system.machine import free_memory
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.sequence import Sequence

_PADDING = 256  # llama.cpp rounds a context up to a multiple of this
_LONGEST_PLAN = 65536  # tokens: even a plan allocates a record for each, and from here on memory is linear in them
_HOST = "CPU"


class Growth:
    """Doubles a sequence's context as needed, up to `limit`. No layer leaves its device for that.

    The limit is set when the context opens. It falls if memory turns out to be gone, and never rises: old turns are
    dropped against it, and each change of that cut would cost a prefill.
    """

    def __init__(self, sequence: Sequence, settings: Settings, draft: Sequence | None = None) -> None:
        self._sequence = sequence
        self._sequences = [sequence, draft] if draft else [sequence]
        self._settings = settings
        self._longest = self.limit = sequence.size
        if settings.context is None:
            self._longest = self._longest_with_one_rope()
            self.limit = self._affordable(self._longest)

    @property
    def remedy(self) -> str:
        """What would give a prompt more room."""
        if self._settings.context is None and self.limit < self._longest:
            return "free some memory, since the context can grow no further in what is left"
        if self.limit >= self._sequence.model.trained_context > 0:
            return "use a model that was trained on a longer context"
        return "raise the context (-c)"

    def make_room(self, tokens: int) -> bool:
        """Grow until the context holds this many tokens. False if it cannot."""
        size = self._sequence.size
        if tokens <= size or tokens > self.limit:
            return tokens <= size
        while size < tokens:
            size *= 2
        wanted = min(size, self.limit)
        if (affordable := self._affordable(wanted)) > self._sequence.size:
            self._resize(affordable)
        if self._held < wanted:
            self.limit = self._held
        return tokens <= self.limit

    @property
    def _held(self) -> int:
        return min(sequence.size for sequence in self._sequences)

    def _resize(self, size: int) -> None:
        for sequence in reversed(self._sequences):  # the draft model first: it must never be the shorter
            sequence.resize(size)
            if sequence.size < size:
                return

    def _longest_with_one_rope(self) -> int:
        """The trained length, unless the cached keys would not be valid there.

        With LongRoPE, llama.cpp chooses its factors by the size of the context, so a context must not grow across the
        model's original length. One that begins at that length, as Phi-3's does, is moved past it while it is empty.
        """
        model = self._sequence.model
        trained = max(model.trained_context, self._sequence.size)
        if not any("rope_factors_long" in tensor.name for tensor in model.header.tensors):
            return trained
        original: int = model.header.get("rope.scaling.original_context_length", trained)
        if self._sequence.size == original < trained:
            self._resize(original + _PADDING)
        return trained if self._sequence.size > original else original // _PADDING * _PADDING

    def _affordable(self, wanted: int) -> int:
        """The largest context up to `wanted` that fits in the memory which is free now."""
        if wanted <= self._sequence.size:
            return self._sequence.size
        # A plan costs a second reading of the model's file, so it is made only when the rough bound falls short.
        rough = self._fitting(self._bytes_per_token(planned=False))
        fitting = rough if rough >= wanted else self._fitting(self._bytes_per_token(planned=True))
        return min(wanted, fitting)

    def _fitting(self, bytes_per_token: Counter[str]) -> int:
        room = self._room()
        more = min((room[device] // cost for device, cost in bytes_per_token.items() if cost), default=self._longest)
        return self._sequence.size + max(0, more) // _PADDING * _PADDING

    def _room(self) -> dict[str, int]:
        """The free bytes of each device. The host also needs room for the copy of the cache that a move makes."""
        devices = hardware.refreshed(self._sequence.model.devices)
        room = {device.name: offload.usable(device.free) for device in devices}
        room[_HOST] = offload.usable(free_memory())
        for sequence in self._sequences:
            room[_HOST] -= sum(memory.cache for memory in sequence.memory)
            if self._settings.mmap and not self._settings.mlock:  # the system counts mapped weights as free
                room[_HOST] -= sequence.memory[0].weights
        return room

    def _bytes_per_token(self, planned: bool) -> Counter[str]:
        """What one more token of context costs on each device. Unless `planned`, as if every buffer grew with it."""
        costs = self._planned_costs.copy() if planned else Counter[str]()
        for sequence in self._sequences[1:] if planned else self._sequences:
            for memory in sequence.memory:
                costs[memory.device] += (memory.cache + memory.compute) // sequence.size
                costs[_HOST] += memory.cache // sequence.size
        return costs

    @cached_property
    def _planned_costs(self) -> Counter[str]:
        """From llama.cpp's plan of a larger context. A sliding window and a recurrent state do not grow."""
        sequence, model = self._sequence, self._sequence.model
        size = max(min(self._longest, _LONGEST_PLAN), 2 * sequence.size)
        layers = offload.obtained(model, self._settings).layers
        plan = offload.estimate(model.header, model.devices, layers, self._settings.changed(context=size))
        costs = Counter[str]()
        for now, then in zip(sequence.memory, plan.memory, strict=True):
            cache = max(0, then.cache - now.cache) // (size - sequence.size)
            compute = max(0, then.compute - now.compute) // (size - sequence.size)
            costs[now.device] += cache + compute
            costs[_HOST] += cache
        return costs
