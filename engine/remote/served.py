"""What a server says about itself and its model."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.events import Loaded
from tokenglass.engine.local.engine import Engine
from tokenglass.engine.remote.dialects import BY_OWNER, LLAMA, UNKNOWN, Dialect, usual_variables
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.shapes import Datum, Listing, Props
from tokenglass.engine.remote.transport import Transport


@dataclass
class Served:
    loaded: Loaded
    dialect: Dialect
    notice: str | None = None
    template: str = ""  # where the server shows it
    _variables: dict[object, tuple[dict[str, Any], list[str]]] = field(default_factory=dict)

    def variables(self, settings: Settings) -> tuple[dict[str, Any], list[str]]:
        """The template's variables for these settings, and notices."""
        key = settings.thinking, settings.reasoning_effort, settings.chat_template_kwargs
        if not self.template or settings.raw or key == ("auto", None, None):
            return usual_variables(settings), []
        if key not in self._variables:
            with Engine() as engine:
                job = "tokenglass.engine.worker.jobs:template_variables"
                self._variables[key] = engine.call(job, self.template, settings.changed(reasoning_budget=-1))
        return self._variables[key]


def discover(transport: Transport, wanted: str | None) -> Served:
    try:
        entries = Listing.model_validate(transport.fetch(f"{transport.base}/models")).data
    except Refused as error:
        if error.status not in (200, 400, 404, 405, 500, 501):
            raise
        if not wanted:
            raise EngineError(f"{error}; check the URL, or name the model with -m") from None
        entries = []
    models = {entry.id: entry for entry in entries if entry.id}
    if not wanted and len(models) != 1:
        listing = f"{len(models)} models ({', '.join(models):.300})" if models else "no models"
        raise InputError(f"the server lists {listing}; name one with -m")

    name, notice = wanted or next(iter(models)), None
    dialect = BY_OWNER.get((models.get(name) or next(iter(entries), Datum())).owned_by, UNKNOWN)
    if dialect is LLAMA and len(models) == 1 and name not in [*models, *entries[0].aliases]:
        name = next(iter(models))
        notice = f"The server does not list {wanted}; it answers with its only model, {name}."
    entry = models.get(name, Datum())
    loaded = Loaded(name, transport.base, remote=True, size=entry.size, context=entry.context or None)
    loaded.build = None if dialect is UNKNOWN else dialect.name
    template = ""
    if dialect is LLAMA:
        with suppress(EngineError):  # a gateway in front may pass on only /v1
            props = Props.model_validate(transport.fetch(f"{transport.root}/props"))
            loaded.context = props.context or loaded.context
            loaded.build = f"{dialect.name} {props.build_info:.40}".strip()
            loaded.special_tokens = [token for token in (props.bos_token, props.eos_token) if token]
            loaded.enders, template = loaded.special_tokens, props.chat_template
            loaded.sees = props.sees
    return Served(loaded, dialect, notice, template)
