"""Keeping the reply of `tokenglass run` in a conversation."""

import time

from tokenglass.cli.output import say
from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Message, Request
from tokenglass.engine.conversation_store import Store, StoreError
from tokenglass.engine.conversations import Conversation, Entry
from tokenglass.engine.events import Event, Prompt, Token


class Saving:
    """Nothing is written until the prompt has been accepted. A fault in the database costs only the saving."""

    def __init__(self, name: str | None, messages: list[Message], settings: Settings) -> None:
        self._store = Store()
        self._conversation = conversation = self._store.load(name) if name else Conversation()
        if messages and messages[0].role == "system":
            conversation.system, messages = messages[0].content, messages[1:]
        settings = settings.changed(
            model=settings.model or (None if settings.url else conversation.model),
            system=settings.system or conversation.system,
        )
        conversation.use(settings)
        for message in messages:
            conversation.add(Entry(message.role, message.content, conversation.head))
        self.recording = Recording(request=Request(conversation.messages(conversation.head), settings))
        self._entry = conversation.add(Entry("assistant", "", conversation.head))
        self._due = 0.0

    def listen(self, event: Event) -> None:
        if isinstance(event, Prompt | Token) and time.monotonic() >= self._due:
            self._due = float("inf") if self._save() else time.monotonic() + 1

    def finish(self) -> str | None:
        """The conversation's id, if it was saved."""
        self._entry.tokens = self.recording.tokens
        if problem := self._save():
            say(f"note: the conversation was not saved: {problem}")
        return None if problem else self._conversation.id

    def _save(self) -> StoreError | None:
        recording = self.recording
        self._entry.take(recording, recording.request.settings, recording.findings, recording.trace)
        try:
            self._store.save(self._conversation, self._entry)
        except StoreError as error:
            return error
        return None
