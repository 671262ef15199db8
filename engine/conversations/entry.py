"""One message of a conversation."""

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
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.message import calls_in, parts_in
from tokenglass.engine.text.parser import Part, spell

_FINDING = ("kind", "start", "end", "message", "cause", "advice")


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
    given: tuple[Part, ...] = ()  # its parts, as they came

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.given if spell(self.given) == self.content else parts_in(self.role, self.content)

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.given)

    @property
    def images(self) -> list[Image]:
        return [part for part in self.given if isinstance(part, Image)]

    @property
    def blank(self) -> bool:
        """A reply that failed or was stopped before it said anything. It is no turn of the chat."""
        unfinished = bool(self.details) and self.details.get("finish_reason") not in ENDED
        silent = self.content == self.details.get("opener", "") and not self.calls
        return self.role == "assistant" and unfinished and silent

    def take(self, reply: Reply, settings: Settings, findings: Iterable[object], trace: Path | None) -> None:
        """Become what `reply` holds so far."""
        if reply.prompt:
            self.given = reply.parts
            self.content = spell(self.given)
        advice = reply.loaded.advice if reply.loaded else {}
        advised = [name for name, (_, origin) in advice.items() if settings.origin(name) == origin]
        self.details = {
            **self.details,
            **reply.figures(),
            "settings": settings.values() | _lasting_files(settings),
            "adapted": [name for name in adapted(settings) if not settings.comes_from(name, Origin.OLLAMA_ADAPTER)],
            "chosen": [name for name in named("Sampling") if name in settings.origins and name not in advised],
            "advised": advised,
            "fingerprint": reply.loaded.fingerprint if reply.loaded else None,
            "opener": reply.opener,
            "findings": [{key: getattr(finding, key) for key in _FINDING} for finding in findings],
            "trace": str(trace) if trace else None,
        }


def _lasting_files(settings: Settings) -> dict[str, str]:
    """With absolute paths, so that the conversation can be resumed from any folder."""
    files = {"template": settings.template, "mmproj": settings.mmproj}
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items() if file}
