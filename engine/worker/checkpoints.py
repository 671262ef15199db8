"""Saved copies of the part of a cache that cannot be rewound: recurrent state, or a sliding window."""

BYTES_LIMIT = 2 << 30  # for all of a sequence's checkpoints, unless it has only one


class Checkpoints:
    """Up to `most` states, each under the number of tokens that the sequence had when it was saved.

    Only the sequence's calls decide which are dropped, so a replay keeps the same ones.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self.states: dict[int, bytearray] = {}

    @property
    def size(self) -> int:
        """The bytes that they take."""
        return sum(len(state) for state in self.states.values())

    def latest(self, length: int) -> int:
        """The most tokens, up to `length`, that a checkpoint gives back."""
        return max((saved_length for saved_length in self.states if saved_length <= length), default=0)

    def add(self, length: int, state: bytearray) -> None:
        """Keep this state, and drop the oldest ones that no longer fit.

        The very first is dropped last but one, because every prompt starts with the system prompt that it covers.
        """
        self.states[length] = state
        while self._over_limit():
            lengths = sorted(self.states)
            keep_system_prompt = len(lengths) > 2
            oldest = lengths[1] if keep_system_prompt else lengths[0]
            del self.states[oldest]

    def cut(self, length: int) -> None:
        """Drop those of more than `length` tokens."""
        self.states = up_to(length, self.states)

    def _over_limit(self) -> bool:
        if len(self.states) > self.most:
            return True
        return len(self.states) > 1 and self.size > BYTES_LIMIT


def up_to(length: int, states: dict[int, bytearray]) -> dict[int, bytearray]:
    """The states of at most `length` tokens."""
    return {saved_length: state for saved_length, state in states.items() if saved_length <= length}
