"""One message of a conversation, with what is known about how it was made."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import adapted, named
from tokenglass.engine.events import ENDED, Token
from tokenglass.engine.reply import Reply
from tokenglass.engine.text.attachments import Attachment
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.message import calls_in, parts_in
from tokenglass.engine.text.parser import Part, spell

_FINDING_KEYS = ("kind", "start", "end", "message", "cause", "advice")
_NOT_CHOSEN = (Origin.DEFAULT, Origin.COMPARED_REPLY)


@dataclass(eq=False)
class Entry:
    """A node of a conversation's tree. Its id is random, so that two programs can add to one conversation."""

    role: str
    content: str
    parent: str | None = None  # the id of the message before it
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created: float = field(default_factory=time.time)
    details: dict[str, Any] = field(default_factory=dict)  # of a reply: its figures, settings, findings and trace
    tokens: list[Token] | None = None  # held here only until they are stored
    given: tuple[Part, ...] = ()  # its parts as they came, which parsing the content may not give back

    @property
    def parts(self) -> tuple[Part, ...]:
        """The given parts if they spell the content, and otherwise those that the content parses into."""
        if spell(self.given) == self.content:
            return self.given
        return parts_in(self.role, self.content)

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.given)

    @property
    def images(self) -> list[Image]:
        return [part for part in self.given if isinstance(part, Image)]

    @property
    def files(self) -> list[Attachment]:
        """The files in a user's message, each as the content has it."""
        places = self.details.get("files", [])
        return [Attachment(place["name"], self.content[place["start"] : place["end"]]) for place in places]

    @property
    def is_cut_short(self) -> bool:
        """Whether this is a reply that the model did not end by itself."""
        return self.role == "assistant" and bool(self.details) and self.details.get("finish_reason") not in ENDED

    @property
    def blank(self) -> bool:
        """Whether this is a reply that failed or was stopped before it said anything. It is no turn of the chat."""
        said_nothing = self.content == self.details.get("opener", "") and not self.calls
        return self.is_cut_short and said_nothing

    def take(self, reply: Reply, settings: Settings, findings: Iterable[object], trace: Path | None) -> None:
        """Take on the text and the figures that `reply` has so far, and record the settings that it is made with."""
        if reply.prompt:
            self.given = reply.parts
            self.content = spell(reply.parts)

        advice = reply.loaded.advice if reply.loaded else {}
        advised = [name for name, (_, origin) in advice.items() if settings.origin(name) == origin]
        given = [name for name in named("Sampling") if not settings.comes_from(name, *_NOT_CHOSEN)]
        chosen = [name for name in given if name not in advised]
        self.details = {
            **self.details,
            **reply.figures(),
            "settings": settings.values() | _absolute_files(settings),
            "adapted": [name for name in adapted(settings) if not settings.comes_from(name, Origin.OLLAMA_ADAPTER)],
            "chosen": chosen,  # the sampling settings that the user gave
            "advised": advised,  # the settings that the model's own defaults gave
            "fingerprint": reply.loaded.fingerprint if reply.loaded else None,
            "opener": reply.opener,
            "findings": [_finding_record(finding) for finding in findings],
            "trace": str(trace) if trace else None,
        }


def as_stored(value: Any) -> Any:
    """A setting's value as the database gives it back: JSON has no tuples."""
    return list(value) if isinstance(value, tuple) else value


def _finding_record(finding: object) -> dict[str, Any]:
    return {key: getattr(finding, key) for key in _FINDING_KEYS}


def _absolute_files(settings: Settings) -> dict[str, str]:
    """The settings that name a file, with absolute paths, so that the conversation can be resumed from any folder."""
    files = {"template": settings.template, "mmproj": settings.mmproj}
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items() if file}
