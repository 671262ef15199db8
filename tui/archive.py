"""The database, on a thread of its own. A fault in it is reported once, and the chat goes on in memory."""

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


class Archive:
    def __init__(self, report: Callable[[str | None], None]) -> None:
        """`report` hears of each new fault, and None when it has passed."""
        self._report, self._store = report, Store()
        self._thread = ThreadPoolExecutor(1, "archive")
        self._unsaved: dict[Conversation, set[Entry]] = {}  # belongs to that thread
        self._saving = 0
        self.problem: str | None = None

    async def call(self, work: Callable[[Store], T]) -> T:
        """Runs after every earlier save. Raises InputError."""
        return await asyncio.wrap_future(self._thread.submit(lambda: work(self._store)))

    async def attempt(self, work: Callable[[Store], T]) -> T | None:
        """`call`, for what the chat can do without."""
        try:
            return await self.call(work)
        except InputError as error:
            self._note(str(error))
            return None

    def save(self, conversation: Conversation, *changed: Entry) -> None:
        """Returns at once. What could not be written is tried again with the next save."""

        def job() -> None:
            self._unsaved.setdefault(conversation, set()).update(changed)
            if turn == self._saving:  # behind a lock, saves would pile up; the last one does for all
                problem = self._flush()
                with suppress(RuntimeError):  # the app has ended
                    loop.call_soon_threadsafe(self._note, problem)

        loop = asyncio.get_running_loop()
        turn = self._saving = self._saving + 1
        self._thread.submit(job)

    def _flush(self) -> str | None:
        try:
            for conversation, changed in list(self._unsaved.items()):
                if conversation.entries:
                    self._store.save(conversation, *changed)
                del self._unsaved[conversation]
        except InputError as error:
            return str(error)
        return None

    def _note(self, problem: str | None) -> None:
        before, self.problem = self.problem, problem
        if problem != before:
            self._report(problem)

    def close(self) -> list[Conversation]:
        """Finish writing, and return the conversations that could not be saved."""
        self._thread.shutdown()
        self.problem = self._flush()
        return [conversation for conversation in self._unsaved if conversation.entries]
