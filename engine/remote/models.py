"""The models that a server lists, and what it says about the one in use."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenglass.configs import Settings, forms
from tokenglass.engine.events import Loaded
from tokenglass.engine.local.engine import Engine
from tokenglass.engine.remote.schemas import ModelEntry
from tokenglass.engine.worker.handles import template_jobs


class TemplateVariables(NamedTuple):
    """What to pass to a server's chat template for some settings."""

    values: dict[str, Any]
    notices: list[str]  # about the settings that the template has no variable for


@dataclass
class ServedModel:
    """The model that requests go to, by the server's own account."""

    loaded: Loaded
    notice: str | None = None
    template: str = ""  # the chat template, where the server shows it
    file: str = ""
    entry: ModelEntry = field(default_factory=ModelEntry)  # in the server's list of models
    listed: list[str] = field(default_factory=list)  # the names of all the server's models
    _variables: dict[object, TemplateVariables] = field(default_factory=dict)

    def variables(self, settings: Settings) -> TemplateVariables:
        """The template's variables for these settings. A worker reads them off the template, once for each choice."""
        choice = (settings.thinking, settings.reasoning_effort, settings.chat_template_kwargs)
        if not self.template or settings.raw or choice == ("auto", None, None):
            return TemplateVariables(_usual_variables(settings), [])
        if choice not in self._variables:
            without_budget = settings.changed(reasoning_budget=-1)
            with Engine() as engine:
                values, notices = engine.call(template_jobs.variables, self.template, without_budget)
            self._variables[choice] = TemplateVariables(values, notices)
        return self._variables[choice]


def _usual_variables(settings: Settings) -> dict[str, Any]:
    """The variables for a template that cannot be read."""
    variables: dict[str, Any] = {}
    if settings.thinking != "auto":
        variables["enable_thinking"] = settings.thinking == "on"
    return variables | forms.variables(settings.chat_template_kwargs)


@dataclass(frozen=True)
class ModelListing:
    """A server's /v1/models, and the name of the model to use. That name need not be listed."""

    entries: list[ModelEntry]
    chosen: str

    @property
    def models(self) -> dict[str, ModelEntry]:
        """The entries that have a name, by that name."""
        return {entry.id: entry for entry in self.entries if entry.id}

    @property
    def owner(self) -> str:
        """The `owned_by` of the chosen model, or else of the first. Most servers put their own name there."""
        if self.chosen in self.models:
            return self.models[self.chosen].owned_by
        return self.entries[0].owned_by if self.entries else ""

    def describe(self, url: str, build: str | None) -> ServedModel:
        """The chosen model, with as much as the listing tells about it."""
        entry = self.models.get(self.chosen, ModelEntry())
        loaded = Loaded(
            self.chosen,
            url,
            remote=True,
            size=entry.size,
            build=build,
            context=entry.context or None,
            trained_context=entry.trained_context or None,
        )
        return ServedModel(loaded, file=entry.root, entry=entry)
