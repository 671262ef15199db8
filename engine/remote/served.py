"""What a server says about itself and its model."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.events import Loaded
from tokenglass.engine.local.engine import Engine
from tokenglass.engine.remote.dialects import BY_OWNER, LLAMA, OLLAMA, OLLAMA_V1, UNKNOWN, Dialect, usual_variables
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.shapes import Datum, Listing, Props, Shown
from tokenglass.engine.remote.transport import Transport
from tokenglass.engine.worker.handles import jobs


@dataclass
class Served:
    loaded: Loaded
    dialect: Dialect
    notice: str | None = None
    template: str = ""  # where the server shows it
    file: str = ""  # its model, by its own account
    _variables: dict[object, tuple[dict[str, Any], list[str]]] = field(default_factory=dict)

    def variables(self, settings: Settings) -> tuple[dict[str, Any], list[str]]:
        """The template's variables for these settings, and notices."""
        key = settings.thinking, settings.reasoning_effort, settings.chat_template_kwargs
        if not self.template or settings.raw or key == ("auto", None, None):
            return usual_variables(settings), []
        if key not in self._variables:
            with Engine() as engine:
                self._variables[key] = engine.call(
                    jobs.template_variables, self.template, settings.changed(reasoning_budget=-1)
                )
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
    name = next(
        (each for each in models if name not in models and each.lower() in (name.lower(), f"{name.lower()}:latest")),
        name,
    )
    dialect = BY_OWNER.get((models.get(name) or next(iter(entries), Datum())).owned_by, UNKNOWN)
    if (dialect is OLLAMA_V1 or (dialect is UNKNOWN and ":" in "".join(models))) and (
        found := _ollama(transport, name)
    ):
        return found  # its `owned_by` is a namespace, and its names all have a tag
    if dialect is LLAMA and len(models) == 1 and name not in [*models, *entries[0].aliases]:
        name = next(iter(models))
        notice = f"The server does not list {wanted}; it answers with its only model, {name}."
    entry = models.get(name, Datum())
    loaded = Loaded(name, transport.base, remote=True, size=entry.size, context=entry.context or None)
    loaded.trained_context = entry.trained or None
    loaded.build = None if dialect is UNKNOWN else dialect.name
    template, file = "", entry.root
    if dialect is LLAMA:
        with suppress(EngineError):  # a gateway in front may pass on only /v1
            props = Props.model_validate(transport.fetch(f"{transport.root}/props"))
            loaded.context = props.context or loaded.context
            loaded.build = f"{dialect.name} {props.build_info:.40}".strip()
            loaded.special_tokens = [token for token in (props.bos_token, props.eos_token) if token]
            loaded.enders, template = loaded.special_tokens, props.chat_template
            loaded.sees, file = props.sees, props.model_path
    return Served(loaded, dialect, notice, template, file)


def _ollama(transport: Transport, name: str) -> Served | None:
    try:
        version = transport.fetch(f"{transport.root}/api/version").get("version")
    except EngineError:
        return None
    if not isinstance(version, str):
        return None
    loaded, shown = Loaded(name, transport.base, remote=True, build=f"{OLLAMA.name} {version:.40}"), Shown()
    with suppress(EngineError):  # the request itself will say that there is no such model
        shown = Shown.model_validate(transport.fetch(f"{transport.root}/api/show", {"model": name}))
    loaded.architecture, loaded.quantisation = shown.architecture, shown.quantisation
    loaded.sees = "vision" in shown.capabilities if shown.capabilities else None
    return Served(loaded, OLLAMA, file="".join(re.findall("^FROM (.*)", shown.modelfile, re.MULTILINE)[:1]))


def is_local(url: str) -> bool:
    return bool(re.match(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", url))


def local_file(url: str, named: str) -> Path | None:
    """A relative path starts from the folder of the process that listens there."""
    import psutil

    if not (named and is_local(url)):
        return None
    path = Path(named)
    with suppress(psutil.Error):
        for each in () if path.is_absolute() else psutil.net_connections("tcp"):
            if each.pid and each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == urlsplit(url).port:
                path = psutil.Process(each.pid).cwd() / Path(named)
    return path if path.is_absolute() and (os.path.isfile(path) or os.path.isfile(path / "config.json")) else None
