"""The model picker."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from textual.binding import Binding

from tokenglass.configs import size
from tokenglass.engine.conversations.tree import lasting_model
from tokenglass.engine.models.sources import stores
from tokenglass.tui.lines import Line, line, spread
from tokenglass.tui.paths import files
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session


class Choice(NamedTuple):
    spec: str
    name: str
    size: str
    where: str
    note: str


def _choice(model: stores.LocalModel) -> Choice:
    return Choice(model.spec, model.name, size(model.size), model.store, f"-m {model.spec}")


def _choices(used: dict[str, str], folders: tuple[str, ...]) -> list[Choice]:
    """`used` has the present and the recent models, each with the word for it. Their siblings follow them."""
    known = {model.spec: _choice(model) for model in stores.installed(folders)}
    first, siblings = dict[str, Choice](), dict[str, Choice]()
    for spec, where in used.items():
        if (file := stores.at(Path(spec), where)).size:
            first[spec] = _choice(file)
            siblings |= {each.spec: _choice(each) for each in stores.beside(file.path)}
        elif os.path.exists(spec) or not os.path.isabs(spec):
            first[spec] = known.get(spec, Choice(spec, spec, "", "", f"-m {spec}"))._replace(where=where)
            siblings |= {
                other: each for other, each in known.items() if other.partition(":")[0] == spec.partition(":")[0]
            }
    found = [*(first | siblings | known | siblings | first).values()]
    have = {choice.spec.partition(":")[0] for choice in found}
    offered = [each for each in stores.SUGGESTED if each.spec not in have]
    return found + [Choice(each.spec, each.spec, each.size, "↓ download", each.note) for each in offered]


class Models(Picker[Choice]):
    BINDINGS = [Binding("tab", "complete", priority=True)]
    KEYS = ("↑↓", "choose"), ("Enter", "open"), ("Tab", "complete"), ("Esc", "back")
    heading = "Choose a model"
    placeholder = "Filter, or type a path, owner/repo[:quant] or an Ollama name"
    _known: list[Choice] | None = None

    def __init__(self, session: Session, recent: Sequence[str] = ()) -> None:
        super().__init__(session)
        self._present = lasting_model(session.settings)
        self._used = {
            each: "current" if each == self._present else "recent" for each in (self._present, *recent) if each
        }

    async def find(self, words: str) -> list[Choice]:
        self._known = self._known or await asyncio.to_thread(_choices, self._used, self.session.settings.model_folders)
        typed = [Choice(words, words, "", "as typed", "A file, a Hugging Face repository or an Ollama model.")]
        found = [each for each in self._known if words.casefold() in f"{each.name} {each.spec}".casefold()]
        paths = [
            Choice(path, Path(path).name + "/" * path.endswith("/"), "", "path", path)
            for path, _ in files(words, self.session)
            if "/" in words and path.lower().endswith((".gguf", "/"))
        ]
        return [*paths, *found, *typed] if words else found

    def action_complete(self) -> None:
        if item := self.current:
            self.field.value = item.spec
            self.field.cursor_position = len(item.spec)

    async def choose(self, item: Choice) -> None:
        if item.spec.endswith("/") and not os.path.isfile(os.path.expanduser(f"{item.spec}config.json")):
            return self.action_complete()
        self.dismiss(item)

    def label(self, item: Choice, width: int) -> Line:
        ink, mark = self.ink, "● " if item.spec == self._present else "  "
        facts = line((f"{item.size}  ", ink.muted), (f"{item.where:<12}", ink.warn if "↓" in item.where else ink.muted))
        return spread(line((mark, ink.accent), item.name), facts, width)

    def describe(self, item: Choice) -> str:
        return item.note
