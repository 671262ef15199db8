"""The size of the server's context, which no response tells. It is the one thing that the tap asks the server."""

import json
from contextlib import closing, suppress

from tokenglass.configs import EngineError, Settings
from tokenglass.engine import Request
from tokenglass.engine.remote.secret import Secret
from tokenglass.engine.remote.servers.server import Server
from tokenglass.engine.remote.transport import Transport
from tokenglass.engine.request import Cancellation

_TIMEOUT_SECONDS = 2
_SMALLEST_CONTEXT = 256
_MOST_CHARACTERS_PER_TOKEN = 4.5  # usually, in a request's JSON


def running_context(server: Server, settings: Settings, request: Request) -> int | None:
    """The context that the server runs this request's model with. The question goes without any key."""
    transport = Transport(settings.changed(timeout=_TIMEOUT_SECONDS), Cancellation(), Secret(key=""))
    with closing(transport), suppress(EngineError):
        context = server.running_context(transport, request.settings.model or "")
        if context:
            return context
    return request.settings.context if "context" in server.load_settings else None


def sign_of_a_full_context(server: Server, request: Request, tokens_read: int | None) -> str | None:
    """For a server that cuts prompts, when its context is not known: a count that is just what a context would be."""
    if not server.hides_cut_prompts or not tokens_read or not request.verbatim:
        return None
    is_power_of_two = tokens_read >= _SMALLEST_CONTEXT and tokens_read.bit_count() == 1
    characters = sum(len(message.content) for message in request.messages)
    characters += len(json.dumps(json.loads(request.settings.tools or "[]"), separators=(",", ":")))
    if not is_power_of_two or characters <= _MOST_CHARACTERS_PER_TOKEN * tokens_read:
        return None
    return (
        f"{server.name} read exactly {tokens_read:,} tokens, a usual size for a context, of {characters:,} characters"
    )
