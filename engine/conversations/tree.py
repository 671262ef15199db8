"""A conversation: a tree of messages, of which one path is shown and sent to the model.

Editing a message or asking for another reply adds a sibling and deletes nothing. The head says which path is current.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings, one_line, write_text
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.markdown import to_markdown
from tokenglass.engine.conversations.resumed_settings import carried_over
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.codec import to_openai
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Part, ToolResult, split

_TITLE_WIDTH = 60
_TITLE_SOURCE_LENGTH = 400  # characters of the first message that are read for its title


@dataclass(eq=False)
class Conversation:
    """The messages of one chat, on all its branches. A message is named by its id, and None is the start."""

    id: str = field(default_factory=lambda: secrets.token_hex(4))
    title: str = ""
    model: str | None = None  # the local model that it last used
    system: str | None = None  # None leaves it to the model, and "" means none
    head: str | None = None  # the last message of the current path
    entries: dict[str, Entry] = field(default_factory=dict)  # by id, oldest first
    _children: defaultdict[str | None, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "Conversation":
        """A new conversation that has these messages as its one path."""
        conversation = cls()
        for entry in conversation.pending(None, messages):
            conversation.add(entry)
        return conversation

    # Changing the tree

    def add(self, entry: Entry) -> Entry:
        """Hang a message under its parent and make it the head. A second child is a branch."""
        self.entries[entry.id] = entry
        self.head = entry.id
        self._children[entry.parent].append(entry)
        if not self.title:
            self.title = _title_of(entry)
        return entry

    def remove(self, entry: Entry) -> None:
        """Take back a message that has no children."""
        removed = self.entries.pop(entry.id)
        self._children[entry.parent].remove(removed)
        self.head = entry.parent
        if not self.entries:
            self.title = ""

    def pending(self, parent: str | None, messages: Iterable[Message]) -> list[Entry]:
        """Make the entries for messages that are to follow `parent`, without adding them."""
        entries = []
        previous = parent
        for message in messages:
            entry = Entry(message.role, message.content, previous, given=message.parts)
            entries.append(entry)
            previous = entry.id
        follows_unanswered = parent in self.entries and self.entries[parent].role == "user"
        if entries and follows_unanswered:
            entries[0].details["joins"] = True
        return entries

    # Paths and branches

    def path_to(self, last: str | None) -> list[Entry]:
        """The messages from the start to this one."""
        path: list[Entry] = []
        while last in self.entries and len(path) < len(self.entries):  # a damaged file could hold a cycle
            entry = self.entries[last]
            path.append(entry)
            last = entry.parent
        return path[::-1]

    @property
    def path(self) -> list[Entry]:
        return self.path_to(self.head)

    def _turns_to(self, last: str | None) -> list[Entry]:
        """The path without its blank replies."""
        return [entry for entry in self.path_to(last) if not entry.blank]

    def siblings(self, entry: Entry) -> list[Entry]:
        """All versions of a message, itself included, oldest first."""
        return self._children[entry.parent]

    def switch(self, entry: Entry, step: int) -> Entry:
        """Show the next or previous version of a message, and the newest of what followed it. Return that version."""
        versions = self.siblings(entry)
        chosen = versions[(versions.index(entry) + step) % len(versions)]
        self.head = self._newest_leaf(chosen)
        return chosen

    def show_branch_with(self, entry_id: str | None) -> None:
        """Show a branch that has this message."""
        if entry_id in self.entries and self.entries[entry_id] not in self.path:
            self.head = self._newest_leaf(self.entries[entry_id])

    def _newest_leaf(self, entry: Entry) -> str:
        """The id of the message that is reached from this one by always taking the newest child."""
        while self._children[entry.id]:
            entry = self._children[entry.id][-1]
        return entry.id

    # What the model is sent

    def messages(self, last: str | None, *pending: Entry) -> list[Message]:
        """The messages to send for the path to `last`, followed by the pending entries."""
        messages = []
        for group in self.sent(last, *pending):
            parts: list[Part] = []
            for entry in group:
                parts += entry.parts
            messages.append(Message(group[0].role, parts))
        return messages

    def sent(self, last: str | None, *pending: Entry) -> list[list[Entry]]:
        """The entries that make up each of `messages`.

        A blank reply is left out. A message that got no answer joins the next: many templates want roles to alternate.
        """
        groups: list[list[Entry]] = []
        for entry in (*self.path_to(last), *pending):
            if groups and _joins(entry, previous=groups[-1][-1]):
                groups[-1].append(entry)
            elif not entry.blank:
                groups.append([entry])
        return groups

    def open_calls(self, last: str | None) -> list[ToolCall]:
        """The calls of the latest reply that have no result yet, if only results have followed that reply."""
        path = self._turns_to(last)
        results = []
        while path and path[-1].role == "tool":
            results.append(path.pop())
        if not path:
            return []
        calls = [call for call in path[-1].calls if call.closed]

        answered_ids = set()
        for entry in results:
            answered_ids |= {part.id for part in entry.parts if isinstance(part, ToolResult)}
        unanswered = [call for call in calls if not call.id or call.id not in answered_ids]
        # The results that name no call answer the remaining calls in order.
        answered_by_id = len(calls) - len(unanswered)
        answered_in_order = max(0, len(results) - answered_by_id)
        return unanswered[answered_in_order:]

    # Settings

    def use(self, settings: Settings) -> None:
        """Record the model and the system prompt that the conversation goes on with."""
        self.model = absolute_model(settings) or self.model
        self.system = settings.system
        if settings.system is None and settings.comes_from("system", Origin.SET_COMMAND):
            self.system = ""  # turned off, so that the model's own does not come back

    def resumed(self, settings: Settings) -> Settings:
        """The settings with the tools and the choices of this conversation's latest reply. What is given now wins."""
        details = self._latest_reply_details()
        keeps_its_model = absolute_model(settings) in (None, self.model)
        settings = carried_over(settings, details, self.model if keeps_its_model else None)
        if not settings.comes_from("tools", Origin.DEFAULT, Origin.CONVERSATION):
            return settings
        tools = details.get("settings", {}).get("tools")
        return settings.taking({"tools": tools or DEFAULT}, Origin.CONVERSATION)

    def _latest_reply_details(self) -> dict[str, Any]:
        """The details of the last reply on the current path that recorded its settings."""
        for entry in reversed(self.path):
            if entry.details.get("settings"):
                return entry.details
        return {}

    # Saving and exporting

    def state_to_save(self) -> tuple[list[Entry], str | None]:
        """The entries and the head to save. A blank reply is saved only if the chat went on from it."""
        entries = list(self.entries.values())  # a copy, since the store may run on another thread
        kept = [entry for entry in entries if not entry.blank or self._children[entry.id]]
        kept_ids = {entry.id for entry in kept}
        head = self.entries.get(self.head or "")
        if head is None or head.id in kept_ids:
            return kept, self.head

        # The head is a blank reply. If it has another version, as after a regenerate that failed, that takes its place.
        other_versions = [entry for entry in self.siblings(head) if entry.id in kept_ids]
        last = self._newest_leaf(other_versions[-1]) if other_versions else head.parent
        for entry in reversed(self.path_to(last)):
            if entry.id in kept_ids:
                return kept, entry.id
        return kept, None

    def as_json(self) -> str:
        """The current path as OpenAI-style messages."""
        messages = [Message("system", self.system)] if self.system else []
        messages += [Message(entry.role, entry.parts) for entry in self._turns_to(self.head)]
        records = [_exported_record(message) for message in messages]
        return json.dumps(records, ensure_ascii=False, indent=2) + "\n"

    def as_markdown(self) -> str:
        return to_markdown(self.title, self.system, self._turns_to(self.head))

    def export(self, path: Path) -> None:
        """Write the current path to a file: as JSON if it is named .json, and otherwise as Markdown."""
        text = self.as_json() if path.suffix.lower() == ".json" else self.as_markdown()
        write_text(path, text)


def absolute_model(settings: Settings) -> str | None:
    """The local model, named so that it is found from any folder. It is None for a server."""
    if settings.url or not settings.model:
        return None
    file = Path(settings.model)
    return str(file.absolute()) if file.exists() else settings.model


def _title_of(entry: Entry) -> str:
    """The first words of a message, or the names of its images if it has no words."""
    words = entry.content[:_TITLE_SOURCE_LENGTH].split()
    if not words:
        words = [image.name for image in entry.images]
    return one_line(" ".join(words), _TITLE_WIDTH)


def _joins(entry: Entry, previous: Entry) -> bool:
    """Whether both are the user's and the earlier one got no answer: a blank reply came between them, or none did."""
    if not entry.role == previous.role == "user":
        return False
    follows_blank_reply = entry.parent != previous.id
    return follows_blank_reply or "joins" in entry.details


def _exported_record(message: Message) -> dict[str, Any]:
    """A message in OpenAI's shape. Reasoning stays in the content if it can be read back from there."""
    reads_back = split(message.content) == split(message.parts) and not message.calls
    return to_openai(message, None if reads_back else "reasoning_content")
