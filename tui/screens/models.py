"""The model picker."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from textual.binding import Binding

from tokenglass.configs import EngineError, InputError, Settings, size
from tokenglass.configs.schema import DEFAULT, MODEL_BOUND
from tokenglass.engine import Interrupted, connect
from tokenglass.engine.conversations.tree import absolute_model
from tokenglass.engine.models.sources.locate import REPO
from tokenglass.engine.shortage import Fit
from tokenglass.engine.worker.handles import inspection
from tokenglass.tui.formatting import sentence
from tokenglass.tui.lines import Fragment, Line, line, spread, width_of
from tokenglass.tui.model_options import ModelOption, known_options, path_options, repository_options
from tokenglass.tui.runner import Runner
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session

_AS_TYPED = "as typed"
_KINDS = {
    "chat": "For chat.",
    "base": "It has no chat template, so it continues your text.",
    "embedder": "It makes vectors for `tokenglass embed`, and cannot chat.",
    "projector": "A part of a model that sees, for --mmproj.",
    "adapter": "An adapter, for --lora.",
}


class ModelPicker(Picker[ModelOption]):
    """Lists the models on this machine and a few to download. Typing filters them, or names any other.

    A worker of its own examines the listed files one by one, so that the chat's model stays as it is.
    """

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
        self._repositories: dict[str, list[ModelOption] | str] = {}  # their options, or why there are none
        self._fits: dict[Path, Fit | Exception] = {}
        self._free_bytes: int | None = None
        self._examiner = Runner(connect, lambda: None)
        self._is_examining = False

    def on_unmount(self) -> None:
        self._examiner.close()

    async def find(self, query: str) -> list[ModelOption]:
        """The paths that the query could go on to, the known models that match it, and the query as it stands."""
        if not self._known_options:
            folders = self.session.settings.model_folders
            self._known_options = await asyncio.to_thread(known_options, self._used_models, folders)
        self.call_later(self._start_examining)
        if not query:
            return self._known_options
        wanted = query.casefold()
        matches = [option for option in self._known_options if wanted in f"{option.name} {option.spec}".casefold()]
        repo, colon, _ = query.partition(":")
        if colon and _is_repository(repo):
            return self._quantisations(repo, query)
        as_typed = ModelOption(query, query, _AS_TYPED, "A file, a Hugging Face repository or an Ollama model.")
        return [*path_options(query), *matches, as_typed]

    def _quantisations(self, repo: str, query: str) -> list[ModelOption]:
        """Those of a repository that match the query. Each that is on this machine is shown as that."""
        if repo not in self._repositories:
            self._repositories[repo] = "Looking up its quantisations…"
            self.run_worker(self._look_up(repo))
        offered = self._repositories[repo]
        installed = {option.spec.casefold(): option for option in self._known_options if option.path}
        as_typed = ModelOption(query.removesuffix(":"), query.removesuffix(":"), _AS_TYPED, "")
        if isinstance(offered, str):
            here = [option for spec, option in installed.items() if f"{spec}:".startswith(query.casefold())]
            return [replace(as_typed, description=offered), *here]
        matches = [option for option in offered if f"{option.spec}:".casefold().startswith(query.casefold())]
        options = [replace(installed.get(option.spec.casefold(), option), name=option.name) for option in matches]
        return options or [replace(as_typed, description="None of the listed quantisations has this name.")]

    async def _look_up(self, repo: str) -> None:
        try:
            self._repositories[repo] = await asyncio.to_thread(repository_options, repo)
        except InputError as error:
            self._repositories[repo] = sentence(error)
        await self.list_items()

    # Examining

    def _start_examining(self) -> None:
        if not self._is_examining:
            self._is_examining = True
            self.run_worker(self._examine_listed())

    async def _examine_listed(self) -> None:
        """Examine each listed file that has not been, as long as there is one."""
        while True:
            paths = [option.path for option in self.items if option.path and option.path not in self._fits]
            if not paths:
                break
            self._fits[paths[0]] = await self._fit_of(paths[0])
            await self.list_items(keep_highlight=True)
        if self._free_bytes is None and any(option.download_bytes for option in self.items):
            await self._measure_free_memory()
        self._is_examining = False

    async def _fit_of(self, path: Path) -> Fit | Exception:
        settings = self._settings_for(str(path))
        held = self._held_bytes()
        try:
            return await self._examiner.run(
                settings, lambda engine, _: engine.call(inspection.fit_in_place_of, settings, held)
            )
        except (InputError, EngineError, Interrupted) as error:
            return error

    async def _measure_free_memory(self) -> None:
        settings = self._settings_for(self.field.value)
        held = self._held_bytes()
        with suppress(InputError, EngineError, Interrupted):
            self._free_bytes = await self._examiner.run(
                settings, lambda engine, _: engine.call(inspection.free_in_place_of, settings, held)
            )
            await self.list_items(keep_highlight=True)

    def _settings_for(self, model: str) -> Settings:
        return self.session.settings.changed(dict.fromkeys(MODEL_BOUND, DEFAULT), model=model, url=None)

    def _held_bytes(self) -> dict[str, int]:
        """What the loaded model would give back on each device. The system already counts mapped weights as free."""
        loaded = self.session.runner.loaded
        held = {}
        for memory in loaded.memory if loaded else ():
            is_mapped = memory.device == "CPU" and self.session.settings.mmap
            held[memory.device] = memory.total - memory.weights if is_mapped else memory.total
        return held

    # Showing and choosing

    def label(self, option: ModelOption, width: int) -> Line:
        colours = self.colours
        marker = "● " if option.spec == self._current_model else "  "
        fit = self._fits.get(option.path) if option.path else None
        kind = fit.kind if isinstance(fit, Fit) else option.kind
        facts = line(
            (f"{kind}  ", colours.muted if kind == "chat" else colours.warn),
            (f"{option.size:>10}  ", colours.muted),
            self._fit_cell(option),
            (f"{option.source:<12}", colours.warn if option.needs_download else colours.muted),
        )
        name = _cut_in_the_middle(option.name, width - width_of(facts) - len(marker) - 1)
        return spread(line((marker, colours.accent), name), facts, width)

    def _fit_cell(self, option: ModelOption) -> Fragment:
        colours = self.colours
        fit = self._fits.get(option.path) if option.path else None
        word = ""
        if isinstance(fit, InputError):  # any other error says nothing of the file
            word = "won't load"
        elif isinstance(fit, Fit) and fit.fits is not None:
            word = "fits" if fit.fits else "too big"
        elif option.download_bytes and self._free_bytes is not None:
            word = "may fit" if option.download_bytes < self._free_bytes else "too big"
        return f"{word:<11}", {"fits": colours.good, "may fit": colours.muted}.get(word, colours.bad)

    def describe(self, option: ModelOption) -> str:
        fit = self._fits.get(option.path) if option.path else None
        if isinstance(fit, Exception):
            return sentence(fit)
        if fit:
            return f"{_KINDS[fit.kind]} {_needs(fit)}\n{option.description}"
        if option.download_bytes and self._free_bytes is not None:
            return f"{option.description}\nIt needs its size and a cache; {size(self._free_bytes)} is free."
        return option.description

    async def choose(self, option: ModelOption) -> None:
        """Pick a model. A folder that holds no checkpoint is entered instead, and a repository's models are listed."""
        is_folder = option.spec.endswith("/")
        is_new_repository = _is_repository(option.spec) and not option.path and ":" not in self.field.value
        if is_folder and not os.path.isfile(os.path.expanduser(f"{option.spec}config.json")):
            self._type(option.spec)
        elif is_new_repository:
            self._type(f"{option.spec}:")
        else:
            self.dismiss(option)

    def action_complete(self) -> None:
        if self.current:
            self._type(self.current.spec)

    def _type(self, text: str) -> None:
        self.field.value = text
        self.field.cursor_position = len(text)


def _cut_in_the_middle(name: str, length: int) -> str:
    """A name's end has its quantisation."""
    if len(name) <= length:
        return name
    end_length = max(1, length // 3)
    return f"{name[: max(0, length - end_length - 1)]}…{name[-end_length:]}"


def _is_repository(name: str) -> bool:
    owner, _, _ = name.partition("/")
    return bool(REPO.fullmatch(name)) and not name.lower().endswith(".gguf") and not os.path.isdir(owner)


def _needs(fit: Fit) -> str:
    if fit.needed is None:
        return ""
    text = f"It needs about {size(fit.needed)}"
    if fit.context:
        text += f" with a context of {fit.context:,}"
    if fit.offload:
        text += f", and {fit.offload.layers} of its {fit.offload.total} layers go on a GPU"
    return f"{text}."
