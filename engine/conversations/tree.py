"""A conversation: a tree of messages, of which one path is shown and sent to the model."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from tokenglass.configs import Settings, one_line, write_text
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT
from tokenglass.engine.conversations.carrying import carried_over
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.exporting import markdown
from tokenglass.engine.request import Message
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.codec import to_openai
from tokenglass.engine.text.parser import ToolResult, split


@dataclass(eq=False)
class Conversation:
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    title: str = ""
    model: str | None = None
    system: str | None = None
    head: str | None = None  # the last message of the current path
    entries: dict[str, Entry] = field(default_factory=dict)
    _children: defaultdict[str | None, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "Conversation":
        for entry in (tree := cls()).pending(None, messages):
            tree.add(entry)
        return tree

    def add(self, entry: Entry) -> Entry:
        """Hang a message under its parent and make it the head. A second child is a branch."""
        self.entries[entry.id], self.head = entry, entry.id
        self._children[entry.parent].append(entry)
        self.title = self.title or one_line(" ".join(entry.content[:400].split() or [i.name for i in entry.images]), 60)
        return entry

    def remove(self, entry: Entry) -> None:
        """Take back a message that has no children."""
        self._children[entry.parent].remove(self.entries.pop(entry.id))
        self.head = entry.parent
        self.title = self.title if self.entries else ""

    def use(self, settings: Settings) -> None:
        self.model, self.system = lasting_model(settings) or self.model, settings.system
        if settings.system is None and settings.comes_from("system", Origin.SET_COMMAND):
            self.system = ""  # turned off, so that the model's own does not come back

    def path_to(self, last: str | None) -> list[Entry]:
        found: list[Entry] = []
        while last in self.entries and len(found) < len(self.entries):  # a damaged file could hold a cycle
            found.append(self.entries[last])
            last = found[-1].parent
        return found[::-1]

    @property
    def path(self) -> list[Entry]:
        return self.path_to(self.head)

    def awaited(self, last: str | None) -> list[ToolCall]:
        """The calls that have no result yet, if only results have followed them."""
        path = [entry for entry in self.path_to(last) if not entry.blank]
        results = list(takewhile(lambda entry: entry.role == "tool", reversed(path)))
        calls = [call for entry in path[: len(path) - len(results)][-1:] for call in entry.calls if call.closed]
        answered = {part.id for entry in results for part in entry.parts if isinstance(part, ToolResult)}
        left = [call for call in calls if not call.id or call.id not in answered]
        return left[max(0, len(results) - (len(calls) - len(left))) :]

    def with_tools(self, settings: Settings) -> Settings:
        """With the tools that the latest reply was offered, unless the settings say which."""
        kept = (entry.details["settings"].get("tools") for entry in self.path[::-1] if entry.details.get("settings"))
        if not settings.comes_from("tools", Origin.DEFAULT, Origin.CONVERSATION):
            return settings
        return settings.taking({"tools": next(kept, None) or DEFAULT}, Origin.CONVERSATION)

    def resumed(self, settings: Settings) -> Settings:
        """With its tools, and the settings that its latest reply had chosen. What is given now wins."""
        last = next((entry.details for entry in self.path[::-1] if entry.details.get("settings")), {})
        same_model = lasting_model(settings) in (None, self.model)
        return self.with_tools(carried_over(settings, last, self.model if same_model else None))

    def pending(self, parent: str | None, asked: Iterable[Message]) -> list[Entry]:
        """The entries for messages that are to follow `parent`. They are not added."""
        entries: list[Entry] = []
        for each in asked:
            entries.append(Entry(each.role, each.content, entries[-1].id if entries else parent, given=each.parts))
        if entries and parent in self.entries and self.entries[parent].role == "user":
            entries[0].details["joins"] = True  # the message before it was left unanswered
        return entries

    def sent(self, last: str | None, *pending: Entry) -> list[list[Entry]]:
        """The entries in each message. An unanswered one joins the next: many templates want roles to alternate."""
        groups: list[list[Entry]] = []
        for entry in (*self.path_to(last), *pending):
            past_blank = groups and entry.parent != groups[-1][-1].id
            if groups and groups[-1][0].role == entry.role == "user" and (past_blank or "joins" in entry.details):
                groups[-1].append(entry)
            elif not entry.blank:
                groups.append([entry])
        return groups

    def messages(self, last: str | None, *pending: Entry) -> list[Message]:
        groups = self.sent(last, *pending)
        return [Message(group[0].role, [part for entry in group for part in entry.parts]) for group in groups]

    def siblings(self, entry: Entry) -> list[Entry]:
        return self._children[entry.parent]

    def switch(self, entry: Entry, step: int) -> Entry:
        """Show the next or previous version of a message, and the newest of what followed it."""
        versions = self.siblings(entry)
        self.head = self._newest(chosen := versions[(versions.index(entry) + step) % len(versions)])
        return chosen

    def reach(self, key: str | None) -> None:
        """Show the branch that has this message."""
        if key in self.entries and self.entries[key] not in self.path:
            self.head = self._newest(self.entries[key])

    def _newest(self, entry: Entry) -> str:
        while self._children[entry.id]:
            entry = self._children[entry.id][-1]
        return entry.id

    def lasting(self) -> tuple[list[Entry], str | None]:
        """The entries and the head to save. A blank reply counts only if the chat went on from it."""
        kept = {key: entry for key, entry in list(self.entries.items()) if not entry.blank or self._children[key]}
        if (last := self.entries.get(self.head or "")) is None or last.id in kept:
            return list(kept.values()), self.head
        others = [each for each in self.siblings(last) if each.id in kept]  # as after a regenerate that failed
        path = self.path_to(self._newest(others[-1]) if others else last.parent)
        return list(kept.values()), next((entry.id for entry in reversed(path) if entry.id in kept), None)

    def as_json(self) -> str:
        """The current path as OpenAI-style messages. Reasoning stays in the content unless it quotes its marker."""
        system = [Message("system", self.system)] if self.system else []
        messages = system + [Message(entry.role, entry.parts) for entry in self.path if not entry.blank]
        inline = (split(m.content) == split(m.parts) and not m.calls for m in messages)
        records = [
            to_openai(m, None if kept else "reasoning_content") for m, kept in zip(messages, inline, strict=True)
        ]
        return json.dumps(records, ensure_ascii=False, indent=2) + "\n"

    def as_markdown(self) -> str:
        return markdown(self.title, self.system, [entry for entry in self.path if not entry.blank])

    def export(self, path: Path) -> None:
        """JSON if the file is named .json, otherwise Markdown."""
        write_text(path, self.as_json() if path.suffix.lower() == ".json" else self.as_markdown())


def lasting_model(settings: Settings) -> str | None:
    """The local model, named so that it is found from any folder."""
    if settings.url or not settings.model:
        return None
    return str(Path(settings.model).absolute()) if Path(settings.model).exists() else settings.model
