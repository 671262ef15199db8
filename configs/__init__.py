"""The settings schema, its loader and the bundled presets; and the errors, text and files that all layers share."""

from tokenglass.configs.display import one_line, size, visible
from tokenglass.configs.errors import EngineError, InputError
from tokenglass.configs.files import MIB, read_text, write_text
from tokenglass.configs.schema import SPECS, Settings

__all__ = [
    "MIB",
    "SPECS",
    "EngineError",
    "InputError",
    "Settings",
    "one_line",
    "read_text",
    "size",
    "visible",
    "write_text",
]
