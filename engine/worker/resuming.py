"""A saved conversation's cache on disk, so that reopening it needs no prefill."""

from collections.abc import Callable

from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.worker.sequence import Sequence

_FORMAT = 2  # of Sequence.dump
FEWEST = 256  # tokens; fewer are prefilled about as fast as they are read back
_STALE = 0.03  # the share of the tokens that may be missing from disk, since each write is the whole cache


class Resuming:
    """`key` gives all that the cache's values depend on: the model, the build and the settings."""

    def __init__(self, sequence: Sequence, key: Callable[[], object]) -> None:
        self._sequence, self._key = sequence, key
        self._conversation: str | None = None
        self._kept: list[int] = []  # what is on disk for it

    def forget(self) -> None:
        self._conversation = None

    def restore(
        self,
        conversation: str | None,
        shelf: DiskCache | None,
        prompt: Callable[[], list[int]],
        make_room: Callable[[int], bool],
    ) -> None:
        """On turning to a conversation: load its cache, if that has more of the `prompt` than the present one."""
        sequence, turned, self._conversation = self._sequence, conversation != self._conversation, conversation
        self._kept = [] if turned else self._kept
        if turned and shelf and shelf.any and (data := shelf.get((_FORMAT, self._key()))):
            ids = prompt()

            def wanted(tokens: list[int]) -> bool:
                if shared(ids, tokens) <= shared(ids, sequence.tokens):
                    return False
                sequence.reset()  # so that growing has nothing to move
                return make_room(max(len(tokens), len(ids) + 1))

            sequence.load(data, wanted)
            self._kept = sequence.tokens[: sequence.loaded]

    def keep(self, shelf: DiskCache | None) -> None:
        tokens = self._sequence.tokens
        if shelf and len(tokens) >= FEWEST and shared(tokens, self._kept) < (1 - _STALE) * len(tokens):
            shelf.put((_FORMAT, self._key()), *self._sequence.dump())
            self._kept = list(tokens)
