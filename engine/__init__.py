"""Models, prompts, generation, embedding and conversations. docs/api.md describes the Python API."""

from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.schema import Settings
from tokenglass.engine.base import Backend, connect
from tokenglass.engine.local import Engine
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Message, Request

__all__ = ["Backend", "Engine", "EngineError", "InputError", "Message", "Reply", "Request", "Settings", "connect"]
