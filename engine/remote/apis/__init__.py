"""The wire formats that servers speak. To add one, subclass `Api` in a file of its own and list it in `APIS`."""

from tokenglass.configs import InputError
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.apis.anthropic_messages import ANTHROPIC_MESSAGES
from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.apis.llama_completion import LLAMA_COMPLETION
from tokenglass.engine.remote.apis.ollama_chat import OLLAMA_CHAT
from tokenglass.engine.remote.apis.ollama_embed import OLLAMA_EMBED
from tokenglass.engine.remote.apis.ollama_generate import OLLAMA_GENERATE
from tokenglass.engine.remote.apis.openai_chat import OPENAI_CHAT
from tokenglass.engine.remote.apis.openai_completions import OPENAI_COMPLETIONS
from tokenglass.engine.remote.apis.openai_embeddings import OPENAI_EMBEDDINGS
from tokenglass.engine.remote.apis.openai_responses import OPENAI_RESPONSES

# A saved body has no path, and is taken for the first API that it fits. So those with the vaguest shapes come last.
APIS: tuple[Api, ...] = (
    OPENAI_CHAT,
    OPENAI_COMPLETIONS,
    OPENAI_RESPONSES,
    OPENAI_EMBEDDINGS,
    ANTHROPIC_MESSAGES,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    OLLAMA_EMBED,
    LLAMA_COMPLETION,
)

# The keys under which some API's request has an image as bare base64, without the start of a data: URL.
BARE_IMAGE_KEYS = frozenset(key for api in APIS for key in api.bare_image_keys)


def api_at(path: str) -> Api | None:
    """The API that is served at this path."""
    return next((api for api in APIS if api.is_at(path)), None)


def api_named(name: str) -> Api:
    return next(api for api in APIS if api.name == name)


def api_of(exchange: Exchange) -> Api:
    """The API of a recorded request. Raises InputError if its path is none of theirs."""
    api = api_at(exchange.path)
    if api is None:
        raise InputError(f"the trace's request went to {exchange.path!r:.80}, which is no API that Tokenglass knows")
    return api


def api_of_response(record: Record) -> Api | None:
    """The API that a whole response, or one object of a stream, belongs to."""
    return next((api for api in APIS if api.recognises(record)), None)
