"""What a server says about itself and its model."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine.events import Loaded
from tokenglass.engine.remote.chunks import dig, listed, printable, whole
from tokenglass.engine.remote.dialects import BY_OWNER, LLAMA, UNKNOWN, Dialect
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.transport import Transport


@dataclass
class Served:
    loaded: Loaded
    dialect: Dialect
    notice: str | None = None


def discover(transport: Transport, wanted: str | None) -> Served:
    try:
        entries = listed(transport.fetch(f"{transport.base}/models").get("data"))
    except Refused as error:
        if error.status not in (200, 400, 404, 405, 500, 501):
            raise
        if not wanted:
            raise EngineError(f"{error}; check the URL, or name the model with -m") from None
        entries = []
    models: dict[str, Any] = {printable(entry["id"]): entry for entry in entries if dig(entry, "id")}
    if not wanted and len(models) != 1:
        listing = f"{len(models)} models ({', '.join(models):.300})" if models else "no models"
        raise InputError(f"the server lists {listing}; name one with -m")

    name, notice = wanted or next(iter(models)), None
    dialect = BY_OWNER.get(str(dig(models.get(name) or dig(entries, 0), "owned_by")), UNKNOWN)
    if dialect is LLAMA and len(models) == 1 and name not in [*models, *listed(dig(entries, 0, "aliases"))]:
        name = next(iter(models))
        notice = f"The server does not list {wanted}; it answers with its only model, {name}."
    entry = models.get(name)
    loaded = Loaded(name, transport.base, remote=True, size=whole(dig(entry, "meta", "size")))
    loaded.context = whole(dig(entry, "meta", "n_ctx")) or whole(dig(entry, "max_model_len")) or None
    loaded.build = None if dialect is UNKNOWN else dialect.name
    if dialect is LLAMA:
        with suppress(EngineError):  # a gateway in front may pass on only /v1
            props = transport.fetch(f"{transport.root}/props")
            loaded.context = whole(dig(props, "default_generation_settings", "n_ctx")) or loaded.context
            loaded.build = f"{dialect.name} {printable(props.get('build_info', '')):.40}".strip()
            loaded.special_tokens = [printable(props[key]) for key in ("bos_token", "eos_token") if props.get(key)]
    return Served(loaded, dialect, notice)
