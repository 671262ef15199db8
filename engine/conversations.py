"""A conversation: a tree of messages, of which one path is shown and sent to the model."""

import json
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenglass.configs.display import one_line
from tokenglass.configs.files import write_text
from tokenglass.configs.schema import Settings
from tokenglass.engine import reasoning
from tokenglass.engine.events import Token
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Message


@dataclass(eq=False)
class Entry:
    """One message. Ids are random, so that two programs can add to one conversation."""

    role: str
    content: str
    parent: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created: float = field(default_factory=time.time)
    details: dict[str, Any] = field(default_factory=dict)  # of a reply: its figures, settings, findings and trace
    tokens: list[Token] | None = None  # held here only until they are stored

    def take(self, reply: Reply, settings: Settings, findings: Iterable[object], trace: Path | None) -> None:
        """Become what `reply` holds so far."""
        prompt = reply.prompt
        opener = reasoning.opener(prompt.text or "") if prompt and prompt.thinking else ""
        if prompt:
            self.content = opener + reply.text
        self.details = {
            **self.details,
            **reply.figures(),
            "settings": settings.values(),
            "fingerprint": reply.loaded.fingerprint if reply.loaded else None,
            "opener": opener,
            "findings": [dict(vars(finding)) for finding in findings],
            "trace": str(trace) if trace else None,
        }


@dataclass(eq=False)
class Conversation:
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    title: str = ""
    model: str | None = None
    system: str | None = None
    head: str | None = None  # the last message of the current path
    entries: dict[str, Entry] = field(default_factory=dict)
    _children: defaultdict[str | None, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    def add(self, entry: Entry) -> Entry:
        """Hang a message under its parent and make it the head. A second child is a branch."""
        self.entries[entry.id], self.head = entry, entry.id
        self._children[entry.parent].append(entry)
        self.title = self.title or one_line(" ".join(entry.content[:400].split()), 60)
        return entry

    def remove(self, entry: Entry) -> None:
        """Take back a message that has no children."""
        self._children[entry.parent].remove(self.entries.pop(entry.id))
        self.head = entry.parent
        self.title = self.title if self.entries else ""

    def use(self, settings: Settings) -> None:
        self.model, self.system = lasting_model(settings) or self.model, settings.system

    def path_to(self, last: str | None) -> list[Entry]:
        found: list[Entry] = []
        while last in self.entries and len(found) < len(self.entries):  # a damaged file could hold a cycle
            found.append(self.entries[last])
            last = found[-1].parent
        return found[::-1]

    @property
    def path(self) -> list[Entry]:
        return self.path_to(self.head)

    def messages(self, last: str | None) -> list[Message]:
        return [Message(entry.role, entry.content) for entry in self.path_to(last)]

    def siblings(self, entry: Entry) -> list[Entry]:
        return self._children[entry.parent]

    def switch(self, entry: Entry, step: int) -> Entry:
        """Show the next or previous version of a message, and the newest of what followed it."""
        versions = self.siblings(entry)
        chosen = last = versions[(versions.index(entry) + step) % len(versions)]
        while self._children[last.id]:
            last = self._children[last.id][-1]
        self.head = last.id
        return chosen

    def as_json(self) -> str:
        """The current path as OpenAI-style messages."""
        system = [Message("system", self.system)] if self.system else []
        return json.dumps(system + self.messages(self.head), default=vars, ensure_ascii=False, indent=2) + "\n"

    def as_markdown(self) -> str:
        parts = [f"# {self.title}", *(["## System", self.system] if self.system else [])]
        for entry in self.path:
            thought, answer = reasoning.split(entry.content)[:2] if entry.role == "assistant" else ("", entry.content)
            parts.append(f"## {entry.role.title()}")
            parts += [f"<details><summary>Reasoning</summary>\n\n{thought}\n\n</details>"] if thought else []
            parts.append(answer)
        return "\n\n".join(parts) + "\n"

    def export(self, path: Path) -> None:
        """JSON if the file is named .json, otherwise Markdown."""
        write_text(path, self.as_json() if path.suffix.lower() == ".json" else self.as_markdown())


def lasting_model(settings: Settings) -> str | None:
    """The local model, named so that it is found from any folder."""
    if settings.url or not settings.model:
        return None
    return str(Path(settings.model).absolute()) if Path(settings.model).exists() else settings.model
