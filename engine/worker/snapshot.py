"""A sequence's whole state, and the bytes in which it is kept on disk."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from tokenglass.engine.events import Step

FORMAT_VERSION = 2
_LENGTH_BYTES = 8
_WHOLE_CACHE = 0  # stands in the list of states where a checkpoint has its length

State = bytearray | memoryview


@dataclass
class Snapshot:
    """All that a new context needs to go on where a sequence left off.

    On disk it is the length of a line of JSON, that line, then the cache and each checkpoint as llama.cpp gave them.
    """

    tokens: list[int]
    steps: list[Step]  # the journal
    position_shortfalls: dict[int, int]  # see `Positions`
    cache: State
    checkpoints: Mapping[int, State]

    def encode(self) -> list[bytes | bytearray | memoryview]:
        """The parts of the file. They are not joined, which would copy the cache."""
        states = {_WHOLE_CACHE: self.cache, **self.checkpoints}
        sizes = [(length, len(state)) for length, state in states.items()]
        head = json.dumps([self.tokens, self.steps, list(self.position_shortfalls.items()), sizes]).encode()
        return [len(head).to_bytes(_LENGTH_BYTES), head, *states.values()]

    @staticmethod
    def decode(data: memoryview) -> "Snapshot":
        """The snapshot in a file's bytes. Its states are views of them."""
        offset = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        tokens, steps, position_shortfalls, sizes = json.loads(bytes(data[_LENGTH_BYTES:offset]))
        states: dict[int, State] = {}
        for length, size in sizes:
            states[length] = data[offset : offset + size]
            offset += size
        cache = states.pop(_WHOLE_CACHE)
        return Snapshot(tokens, [Step(*step) for step in steps], dict(position_shortfalls), cache, checkpoints=states)
