"""A saved conversation's cache on disk, so that reopening it needs no prefill."""

from collections.abc import Callable

from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.prefix import common_prefix_length
from tokenglass.engine.worker.sequence import Sequence
from tokenglass.engine.worker.snapshot import FORMAT_VERSION, Snapshot

_FEWEST_TOKENS = 256  # fewer are prefilled about as fast as they are read back
_MOST_UNSAVED_SHARE = 0.03  # of the tokens; some may be missing from disk, since each write is the whole cache


class SavedState:
    """Writes a sequence's state to its conversation's disk cache, and reads it back on a return to the conversation.

    `key` gives all that the cache's values depend on: the model, the build and the settings. `make_room` lets the
    context hold some number of tokens, and says whether it can.
    """

    def __init__(self, sequence: Sequence, key: Callable[[], object], make_room: Callable[[int], bool]) -> None:
        self._sequence = sequence
        self._key = key
        self._make_room = make_room
        self._conversation: str | None = None
        self._tokens_on_disk: list[int] = []  # of that conversation

    def forget_conversation(self) -> None:
        """Take the next request for a return to its conversation, even if that is the present one."""
        self._conversation = None

    def restore(
        self, conversation: str | None, disk_cache: DiskCache | None, prompt_ids: Callable[[], list[int]]
    ) -> None:
        """On a change of conversation, load its saved state, if that holds more of the prompt than the cache does."""
        if conversation == self._conversation:
            return
        self._conversation = conversation
        self._tokens_on_disk = []
        if not disk_cache or not disk_cache.has_entries:
            return
        data = disk_cache.get(self._file_key())
        if not data:
            return
        ids = prompt_ids()
        self._load_if_better(Snapshot.decode(data), ids)
        self._tokens_on_disk = self._sequence.tokens[: self._sequence.tokens_from_disk]

    def save(self, disk_cache: DiskCache) -> None:
        """Write the state, unless it is short or nearly all of it is on disk already."""
        tokens = self._sequence.tokens
        if len(tokens) < _FEWEST_TOKENS:
            return
        if common_prefix_length(tokens, self._tokens_on_disk) >= (1 - _MOST_UNSAVED_SHARE) * len(tokens):
            return
        disk_cache.put(self._file_key(), *self._sequence.snapshot().encode())
        self._tokens_on_disk = list(tokens)

    def _file_key(self) -> object:
        return FORMAT_VERSION, self._key()

    def _load_if_better(self, snapshot: Snapshot, prompt_ids: list[int]) -> None:
        if common_prefix_length(prompt_ids, snapshot.tokens) <= common_prefix_length(prompt_ids, self._sequence.tokens):
            return
        self._sequence.reset()  # so that growing has nothing to move
        fits = self._make_room(max(len(snapshot.tokens), len(prompt_ids) + 1))
        if fits:
            self._sequence.load(snapshot)
