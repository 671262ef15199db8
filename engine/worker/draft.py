"""Guessing the next tokens by finding the latest ones earlier in the context."""

from itertools import takewhile

_KEY = 3  # tokens
_LONGEST_MATCH = 64
_LEAST_MATCH = 8


class Lookup:
    """A rejected draft costs time, so it drafts only after a long match, and asks for a longer one after a miss.

    It adapts to acceptance alone, never to the clock, so that a seed gives the same batches again.
    """

    def __init__(self, tokens: list[int], most: int) -> None:
        self.tokens, self.most = list(tokens), most
        self.drafted = self.accepted = 0
        self._seen: dict[tuple[int, ...], list[int]] = {}
        self._indexed = _KEY
        self._needed = _LEAST_MATCH

    def propose(self) -> list[int]:
        tokens = self.tokens
        for end in range(self._indexed, len(tokens)):
            self._seen.setdefault(tuple(tokens[end - _KEY : end]), []).append(end)
        self._indexed = max(self._indexed, len(tokens))
        places = self._seen.get(tuple(tokens[-_KEY:]))
        if not places:
            return []
        length, end = max((self._match(end), end) for end in places[-8:])
        # Until a draft has been accepted whole, a phrase that happens to recur is likelier than a copy.
        recent = self.accepted * 4 >= self.drafted * 3 > 0
        if length < (_KEY + 1 if recent and self._needed == _LEAST_MATCH else self._needed):
            return []
        count = min(self.most, max(7, length * 2 - 1) if recent else length - 1)
        following = list(takewhile(lambda token: token >= 0, tokens[end : end + count]))  # no image can be drawn
        return (following * count)[:count]  # a match that runs into the present is a cycle

    def _match(self, end: int) -> int:
        length, tokens = _KEY, self.tokens
        while length < min(end, _LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
            length += 1
        return length

    def report(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        if accepted * 3 < drafted:
            self._needed = min(self._needed + 4, _LONGEST_MATCH)
        elif accepted == drafted:
            self._needed = _LEAST_MATCH
