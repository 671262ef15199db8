"""The model picker."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from textual.binding import Binding

from tokenglass.configs import size
from tokenglass.engine.conversations.tree import absolute_model
from tokenglass.engine.models.sources import stores
from tokenglass.tui.lines import Line, line, spread
from tokenglass.tui.paths import complete_path, is_missing_file
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session


@dataclass(frozen=True)
class ModelOption:
    """One row of the picker."""

    spec: str  # what to give to -m
    name: str
    source: str  # why it is listed, such as "recent", or the store that holds it
    description: str
    size: str = ""
    needs_download: bool = False


class ModelPicker(Picker[ModelOption]):
    """Lists the models on this machine and a few to download. Typing filters them, or names any other."""

    BINDINGS = [Binding("tab", "complete", priority=True)]
    KEY_HINTS = [("↑↓", "choose"), ("Enter", "open"), ("Tab", "complete"), ("Esc", "back")]
    PLACEHOLDER = "Filter, or type a path, owner/repo[:quant] or an Ollama name"
    heading = "Choose a model"

    def __init__(self, session: Session, recent_models: Sequence[str]) -> None:
        super().__init__(session)
        self._current_model = absolute_model(session.settings)
        self._used_models: dict[str, str] = {}  # each with the word that it is listed under
        if self._current_model:
            self._used_models[self._current_model] = "current"
        for model in recent_models:
            if model:
                self._used_models.setdefault(model, "recent")
        self._known_options: list[ModelOption] = []

    async def find(self, query: str) -> list[ModelOption]:
        """The paths that the query could go on to, the known models that match it, and the query as it stands."""
        if not self._known_options:
            folders = self.session.settings.model_folders
            self._known_options = await asyncio.to_thread(_known_options, self._used_models, folders)
        if not query:
            return self._known_options
        wanted = query.casefold()
        matches = [option for option in self._known_options if wanted in f"{option.name} {option.spec}".casefold()]
        as_typed = ModelOption(
            spec=query,
            name=query,
            source="as typed",
            description="A file, a Hugging Face repository or an Ollama model.",
        )
        return [*_path_options(query), *matches, as_typed]

    def label(self, option: ModelOption, width: int) -> Line:
        colours = self.colours
        marker = "● " if option.spec == self._current_model else "  "
        source_style = colours.warn if option.needs_download else colours.muted
        facts = line((f"{option.size}  ", colours.muted), (f"{option.source:<12}", source_style))
        return spread(line((marker, colours.accent), option.name), facts, width)

    def describe(self, option: ModelOption) -> str:
        return option.description

    async def choose(self, option: ModelOption) -> None:
        """Pick a model. A folder is entered instead, unless it holds a Hugging Face checkpoint."""
        is_folder = option.spec.endswith("/")
        if is_folder and not os.path.isfile(os.path.expanduser(f"{option.spec}config.json")):
            self.action_complete()
        else:
            self.dismiss(option)

    def action_complete(self) -> None:
        option = self.current
        if option:
            self.field.value = option.spec
            self.field.cursor_position = len(option.spec)


def _known_options(used_models: dict[str, str], folders: tuple[str, ...]) -> list[ModelOption]:
    """The current and recent models, then their siblings, then all other installed models, then some to download.

    A sibling is a file in the same folder, or another quantisation from the same repository.
    """
    installed = {model.spec: _local_option(model) for model in stores.installed(folders)}
    used: dict[str, ModelOption] = {}
    siblings: dict[str, ModelOption] = {}
    for spec, source in used_models.items():
        file = stores.at(Path(spec), source)
        if file.size:
            used[spec] = _local_option(file)
            for neighbour in stores.beside(file.path):
                siblings[neighbour.spec] = _local_option(neighbour)
        elif not is_missing_file(spec):
            if spec in installed:
                used[spec] = replace(installed[spec], source=source)
            else:
                used[spec] = ModelOption(spec=spec, name=spec, source=source, description=f"-m {spec}")
            for option in installed.values():
                if _repository(option.spec) == _repository(spec):
                    siblings[option.spec] = option

    by_spec = dict(used)
    for spec, option in (*siblings.items(), *installed.items()):
        by_spec.setdefault(spec, option)
    options = list(by_spec.values())
    return options + _download_options(options)


def _local_option(model: stores.LocalModel) -> ModelOption:
    return ModelOption(
        spec=model.spec, name=model.name, source=model.store, description=f"-m {model.spec}", size=size(model.size)
    )


def _download_options(listed: list[ModelOption]) -> list[ModelOption]:
    """The suggested models of which no quantisation is listed yet."""
    repositories = {_repository(option.spec) for option in listed}
    return [
        ModelOption(
            spec=suggestion.spec,
            name=suggestion.spec,
            source="↓ download",
            description=suggestion.note,
            size=suggestion.size,
            needs_download=True,
        )
        for suggestion in stores.SUGGESTED
        if suggestion.spec not in repositories
    ]


def _path_options(query: str) -> list[ModelOption]:
    """The GGUF files and the folders that a query with a slash in it could go on to."""
    if "/" not in query:
        return []
    options = []
    for path in complete_path(query):
        if path.endswith("/"):
            options.append(ModelOption(spec=path, name=f"{Path(path).name}/", source="path", description=path))
        elif path.lower().endswith(".gguf"):
            options.append(ModelOption(spec=path, name=Path(path).name, source="path", description=path))
    return options


def _repository(spec: str) -> str:
    """A model's name without its :quant or :tag."""
    return spec.partition(":")[0]
