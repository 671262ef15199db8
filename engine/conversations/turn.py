"""One turn of a conversation, for the chat and for `run`: what is sent, and the entry that the reply fills."""

import time
from collections.abc import Iterable
from pathlib import Path

from tokenglass.configs import InputError, Settings
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.resuming import Start
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Message, Request
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import ToolResult

_SAVE_EVERY = 1.0  # seconds, while a reply streams


def result(call: ToolCall, text: str) -> Message:
    return Message("tool", [ToolResult(text, call.id)])


def results(conversation: Conversation, texts: list[str]) -> list[Message]:
    """One for each call that is still open."""
    if len(calls := conversation.awaited(conversation.head)) != len(texts):
        names = f": {', '.join(call.name for call in calls)}" if calls else ""
        raise InputError(f"the results number {len(texts)}, and the open tool calls {len(calls)}{names}")
    return [*map(result, calls, texts)]


class Turn:
    """It adds what is asked and the reply's entry under `parent` at once. Saving is the caller's."""

    def __init__(
        self, tree: Conversation, parent: str | None, settings: Settings, asked: list[Message], start: Start | None
    ) -> None:
        self.conversation, self._head, self._start = tree, tree.head, start or Start()
        self._added, self._due = tree.pending(parent, asked), 0.0
        tree.use(settings)
        for entry in self._added:
            parent = tree.add(entry).id
        self.request = Request(tree.messages(parent), settings, self._start.text, self._start.ids, conversation=tree.id)
        self.entry = tree.add(Entry("assistant", self._start.shown, parent))
        self.entry.details = {"starts": self._start.starts}

    def due(self) -> bool:
        """Whether it is time to save the reply so far."""
        if due := time.monotonic() >= self._due:
            self._due = time.monotonic() + _SAVE_EVERY
        return due

    def sync(self, reply: Reply, findings: Iterable[object], trace: Path | None, ended: bool = False) -> None:
        request = self.request.advised(reply.loaded.advice) if reply.loaded else self.request
        self.entry.take(reply, request.settings, findings, trace)
        if ended:
            self.entry.details["finish_reason"] = reply.finish_reason or "cancelled"
            self.entry.tokens = self._start.inherited(reply) + reply.tokens

    def retract(self) -> list[Entry]:
        """Leave the conversation as it was, because the request was refused. Returns what was taken back."""
        for entry in (entries := [self.entry, *reversed(self._added)]):
            self.conversation.remove(entry)
        self.conversation.head = self._head
        return entries
