"""One turn of a conversation, for the chat and for `run`: what is sent, and the entry that the reply fills."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenglass.configs import InputError, Settings
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.reply_start import Start
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Request
from tokenglass.engine.text.attachments import Attachment, places_in
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import ToolResult

_SECONDS_BETWEEN_SAVES = 1.0  # while a reply streams


def result(call: ToolCall, text: str) -> Message:
    """The message that answers a call with this text."""
    return Message("tool", [ToolResult(text, call.id)])


def tool_results(conversation: Conversation, texts: list[str]) -> list[Message]:
    """The messages that answer the conversation's open calls, in order. There must be one text for each."""
    calls = conversation.open_calls(conversation.head)
    if len(calls) != len(texts):
        problem = f"the results number {len(texts)}, and the open tool calls {len(calls)}"
        if calls:
            problem += f": {', '.join(call.name for call in calls)}"
        raise InputError(problem)
    return [result(call, text) for call, text in zip(calls, texts, strict=True)]


class Turn:
    """A turn that is under way. Making one adds the new messages, and an entry for the reply, under `parent`.

    The caller sends `request`, calls `sync` as the reply grows, and saves the conversation.
    """

    def __init__(
        self,
        tree: Conversation,
        parent: str | None,
        settings: Settings,
        asked: list[Message],
        start: Start | None,
        attachments: Sequence[Attachment] = (),
    ) -> None:
        """Each message that holds one of the `attachments` keeps a record of where."""
        self.conversation = tree
        self._earlier_head = tree.head
        self._start = start or Start()
        self._next_save = 0.0

        self._asked_entries = tree.pending(parent, asked)
        tree.use(settings)
        for entry in self._asked_entries:
            files = places_in(entry.content, attachments)
            if files:
                entry.details["files"] = files
            tree.add(entry)
            parent = entry.id
        self.request = Request(
            tree.messages(parent), settings, prefix=self._start.text, prefix_ids=self._start.ids, conversation=tree.id
        )
        self.entry = Entry("assistant", self._start.shown, parent, details={"starts": self._start.starts})
        tree.add(self.entry)

    def due(self) -> bool:
        """Whether it is time to save the reply so far. If so, the wait for the next time begins."""
        now = time.monotonic()
        if now < self._next_save:
            return False
        self._next_save = now + _SECONDS_BETWEEN_SAVES
        return True

    def sync(self, reply: Reply, findings: Iterable[object], trace: Path | None, ended: bool = False) -> None:
        """Bring the reply's entry up to date. Once the reply has `ended`, the entry also gets its tokens."""
        request = self.request.advised(reply.loaded.advice) if reply.loaded else self.request
        self.entry.take(reply, request.settings, findings, trace)
        if ended:
            self.entry.details["finish_reason"] = reply.finish_reason or "cancelled"
            self.entry.tokens = self._start.inherited_tokens(reply) + reply.tokens

    def retract(self) -> list[Entry]:
        """Leave the conversation as it was, because the request was refused. Return the entries taken back."""
        entries = [self.entry, *reversed(self._asked_entries)]
        for entry in entries:
            self.conversation.remove(entry)
        self.conversation.head = self._earlier_head
        return entries
