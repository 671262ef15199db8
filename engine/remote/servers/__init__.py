"""The servers that Tokenglass can tell apart. To add one, subclass `Server` in a file and list it in `SERVERS`."""

from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.servers.llama_server import LLAMA_SERVER
from tokenglass.engine.remote.servers.lm_studio import LM_STUDIO
from tokenglass.engine.remote.servers.ollama import OLLAMA, OLLAMA_BEHIND_GATEWAY
from tokenglass.engine.remote.servers.server import Server
from tokenglass.engine.remote.servers.vllm import VLLM

# A server is taken for the first of these that recognises it. Ollama may go by the models' names alone, so it is last.
SERVERS: tuple[Server, ...] = (
    LLAMA_SERVER,
    VLLM,
    LM_STUDIO,
    OLLAMA,
    OLLAMA_BEHIND_GATEWAY,
)


def author_of(api: Api, record: Record) -> Server | None:
    """The server that an object of a response gives away, if it gives one away."""
    return next((server for server in SERVERS if server.wrote(api, record)), None)


def reports_invalid_text(error: Refused) -> bool:
    """Whether this is some server's error for a model that wrote invalid UTF-8. A gateway may hide which server."""
    return any(server.reports_invalid_text(error) for server in SERVERS)


def repeat_limit() -> int:
    """The run of equal tokens after which a server ends a reply by itself: the longest, if servers differ."""
    return max(server.repeat_limit for server in SERVERS if server.repeat_limit)


def context_advice() -> str:
    """How to raise the context, for each server that cuts a long prompt instead of refusing it."""
    return "; ".join(f"for {server.name}: {server.context_advice}" for server in SERVERS if server.context_advice)
