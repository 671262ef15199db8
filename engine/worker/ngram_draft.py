"""Drafting the next tokens by finding the latest n-gram earlier in the context, and proposing what followed it."""

from itertools import takewhile

_NGRAM = 3  # tokens
_OCCURRENCES_TRIED = 8  # the latest ones

# A match is the run of tokens that is the same before an occurrence and before the present.
_LONGEST_MATCH = 64
_USUAL_REQUIRED_MATCH = 8
_REQUIRED_MATCH_WHILE_COPYING = _NGRAM + 1
_REQUIRED_MORE_AFTER_MISS = 4

_COPYING_ACCEPTANCE = 3 / 4  # with this share of all drafted tokens accepted, the reply is taken to be copying
_MISS_ACCEPTANCE = 1 / 3  # a draft with less than this share accepted is a miss
_SHORTEST_DRAFT_WHILE_COPYING = 7


class NgramDrafter:
    """Drafts for one reply. A rejected draft costs time, so it needs a long match, and a longer one after a miss.

    It adapts to acceptance alone, never to the clock, so that a seed gives the same batches again.
    """

    def __init__(self) -> None:
        self._ends_by_ngram: dict[tuple[int, ...], list[int]] = {}
        self._next_end = _NGRAM  # the n-grams that end before this are indexed
        self._required_match = _USUAL_REQUIRED_MATCH
        self._drafted = 0
        self._accepted = 0

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow `tokens`, which must begin with those of the call before."""
        self._index(tokens)
        ends = self._ends_by_ngram.get(tuple(tokens[-_NGRAM:]))
        if not ends:
            return []
        match_length, end = max((_match_length(tokens, end), end) for end in ends[-_OCCURRENCES_TRIED:])
        count = min(most, self._draft_length(match_length))
        continuation = list(takewhile(lambda token: token >= 0, tokens[end : end + count]))  # no image can be drawn
        repeated = continuation * count  # a match that runs into the present is a cycle
        return repeated[:count]

    def report(self, drafted: int, accepted: int) -> None:
        """Learn how many tokens of the last draft were accepted."""
        self._drafted += drafted
        self._accepted += accepted
        if accepted / drafted < _MISS_ACCEPTANCE:
            self._required_match = min(self._required_match + _REQUIRED_MORE_AFTER_MISS, _LONGEST_MATCH)
        elif accepted == drafted:
            self._required_match = _USUAL_REQUIRED_MATCH

    def _index(self, tokens: list[int]) -> None:
        """Note where each new n-gram ends, except the last, which nothing follows yet."""
        for end in range(self._next_end, len(tokens)):
            ngram = tuple(tokens[end - _NGRAM : end])
            self._ends_by_ngram.setdefault(ngram, []).append(end)
        self._next_end = max(self._next_end, len(tokens))

    def _draft_length(self, match_length: int) -> int:
        """How many tokens to draft after a match this long. It may be none."""
        # Until drafts are being accepted, a phrase that happens to recur is likelier than a copy.
        copying = self._drafted > 0 and self._accepted / self._drafted >= _COPYING_ACCEPTANCE
        required_match = self._required_match
        if copying and required_match == _USUAL_REQUIRED_MATCH:
            required_match = _REQUIRED_MATCH_WHILE_COPYING
        if match_length < required_match:
            return 0
        if copying:
            return max(_SHORTEST_DRAFT_WHILE_COPYING, 2 * match_length - 1)
        return match_length - 1


def _match_length(tokens: list[int], end: int) -> int:
    """How many tokens before `end` equal the last ones, given that an n-gram's worth do."""
    longest = min(end, _LONGEST_MATCH)
    length = _NGRAM
    while length < longest and tokens[end - length - 1] == tokens[-length - 1]:
        length += 1
    return length
