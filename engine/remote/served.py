"""What a server says about itself and its model."""

from contextlib import suppress
from dataclasses import dataclass

from tokenglass.configs import EngineError, InputError
from tokenglass.engine.events import Loaded
from tokenglass.engine.remote.dialects import BY_OWNER, LLAMA, UNKNOWN, Dialect
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.shapes import Datum, Listing, Props
from tokenglass.engine.remote.transport import Transport


@dataclass
class Served:
    loaded: Loaded
    dialect: Dialect
    notice: str | None = None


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
    if dialect is LLAMA:
        with suppress(EngineError):  # a gateway in front may pass on only /v1
            props = Props.model_validate(transport.fetch(f"{transport.root}/props"))
            loaded.context = props.context or loaded.context
            loaded.build = f"{dialect.name} {props.build_info:.40}".strip()
            loaded.special_tokens = [token for token in (props.bos_token, props.eos_token) if token]
    return Served(loaded, dialect, notice)
