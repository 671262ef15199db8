"""The database of conversations, on a thread of its own, so that the screen never waits for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tokenglass.configs import InputError
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation

T = TypeVar("T")


class BackgroundStore:
    """Runs work on the `Store` in order. A fault in the database is reported once, and the chat goes on in memory."""

    def __init__(self, on_problem: Callable[[str | None], None]) -> None:
        """`on_problem` is called with each new fault, and with None when the fault has passed."""
        self.problem: str | None = None
        self._on_problem = on_problem
        self._store = Store()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="store")
        self._unsaved: dict[Conversation, set[Entry]] = {}  # belongs to that thread
        self._saves_requested = 0

    async def call(self, work: Callable[[Store], T]) -> T:
        """Run `work` on the store, after every earlier save. Raises InputError."""
        return await asyncio.wrap_future(self._thread.submit(work, self._store))

    async def attempt(self, work: Callable[[Store], T]) -> T | None:
        """Like `call`, for what the chat can do without: a fault is reported, and gives None."""
        try:
            return await self.call(work)
        except InputError as error:
            self._set_problem(str(error))
            return None

    def save(self, conversation: Conversation, *changed: Entry) -> None:
        """Queue a save and return at once. What could not be written is tried again with the next save."""
        loop = asyncio.get_running_loop()
        self._saves_requested += 1
        save_number = self._saves_requested

        def write() -> None:
            self._unsaved.setdefault(conversation, set()).update(changed)
            # Saves would pile up behind a locked database, so only the latest one writes, and it writes for all.
            if save_number != self._saves_requested:
                return
            problem = self._flush()
            with suppress(RuntimeError):  # the app has ended
                loop.call_soon_threadsafe(self._set_problem, problem)

        self._thread.submit(write)

    def close(self) -> list[Conversation]:
        """Finish writing, and return the conversations that could not be saved."""
        self._thread.shutdown()
        self.problem = self._flush()
        return [conversation for conversation in self._unsaved if conversation.entries]

    def _flush(self) -> str | None:
        """Write all that is unsaved. Returns the fault that stopped it, if one did."""
        try:
            for conversation, changed in list(self._unsaved.items()):
                if conversation.entries:
                    self._store.save(conversation, *changed)
                del self._unsaved[conversation]
        except InputError as error:
            return str(error)
        return None

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._on_problem(problem)
