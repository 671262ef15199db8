"""Saved copies of the part of a cache that cannot be rewound: recurrent state, or a sliding window."""

BYTES_LIMIT = 2 << 30


class Checkpoints:
    """Each is for the first N tokens of the sequence. Only the calls decide what is dropped, so a replay agrees."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.states: dict[int, bytearray] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self.states.values()))

    def latest(self, length: int) -> int:
        """The most tokens, up to `length`, that a checkpoint gives back."""
        return max((at for at in self.states if at <= length), default=0)

    def add(self, length: int, state: bytearray) -> None:
        """The first is dropped last but one, because every prompt starts with the system prompt that it covers."""
        self.states[length] = state
        while len(self.states) > self.most or (len(self.states) > 1 and self.size > BYTES_LIMIT):
            del self.states[sorted(self.states)[len(self.states) > 2]]

    def cut(self, length: int) -> None:
        self.states = {at: state for at, state in self.states.items() if at <= length}
