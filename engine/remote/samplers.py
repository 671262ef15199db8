"""Reading and changing the samplers of another client's request. They go by the names of Tokenglass's settings."""

from collections.abc import Mapping
from typing import Any

from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.bodies import SAMPLERS, replaced
from tokenglass.engine.remote.servers.server import Server


def requested(server: Server, api: Api, body: Record) -> dict[str, Any]:
    """The samplers that a request sets. A field that the server does not read in this API sets none."""
    values = {}
    for key, value in api.sampling(body).items():
        name = SAMPLERS.get(key, key)
        if value is not None and server.sampler_field(api, name):
            values[name] = value
    return values


def with_field(api: Api, body: Record, key: str, value: Any) -> Record:
    """A copy of a request with another value in one of its sampling fields. None leaves the field out."""
    return replaced(body, (*api.sampling_place, key), value)


def changed(server: Server, api: Api, body: Record, values: Mapping[str, Any]) -> Record:
    """A copy of a request with these values, for each sampler that the server reads in this API."""
    for name, value in values.items():
        field = server.sampler_field(api, name)
        if field is None:
            continue
        other_spellings = [key for key in api.sampling(body) if key != field and SAMPLERS.get(key) == name]
        for key in other_spellings:
            body = with_field(api, body, key, None)
        body = with_field(api, body, field, None if value == () else value)
        if name in ("logit_bias", "ignore_eos") and server.clears_default_bias:
            given_bias = api.sampling(body).get("logit_bias")
            body = with_field(api, body, "logit_bias", given_bias or {})
    return body
