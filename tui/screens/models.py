"""The model picker."""

import asyncio
from typing import NamedTuple

from tokenglass.configs import size
from tokenglass.engine.models.sources import stores
from tokenglass.tui.lines import Line, line, spread
from tokenglass.tui.screens.dialogs import Picker


class Choice(NamedTuple):
    spec: str
    name: str
    size: str
    where: str
    note: str


def _choices() -> list[Choice]:
    found = [Choice(m.spec, m.name, size(m.size), m.store, f"-m {m.spec}") for m in stores.installed()]
    have = {choice.spec.partition(":")[0] for choice in found}
    offered = [each for each in stores.SUGGESTED if each.spec not in have]
    return found + [Choice(each.spec, each.spec, each.size, "↓ download", each.note) for each in offered]


class Models(Picker[Choice]):
    heading = "Choose a model"
    placeholder = "Filter, or type a path, owner/repo[:quant] or an Ollama name"
    _known: list[Choice] | None = None

    async def find(self, words: str) -> list[Choice]:
        known = self._known = self._known or await asyncio.to_thread(_choices)
        typed = [Choice(words, words, "", "as typed", "A file, a Hugging Face repository or an Ollama model.")]
        found = [each for each in known if words.casefold() in f"{each.name} {each.spec}".casefold()]
        return found + typed if words else found

    def label(self, item: Choice, width: int) -> Line:
        ink, mark = self.ink, "● " if item.spec == self.session.settings.model else "  "
        facts = line((f"{item.size}  ", ink.muted), (f"{item.where:<12}", ink.warn if "↓" in item.where else ink.muted))
        return spread(line((mark, ink.accent), item.name), facts, width)

    def describe(self, item: Choice) -> str:
        return item.note
