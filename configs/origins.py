"""Where a setting's value came from.

Settings, traces and messages hold an origin as a label, such as "flag" or "preset creative". Code asks about it with
`Settings.comes_from` or `Origin.of`, and never compares labels itself.
"""

from enum import StrEnum


class Origin(StrEnum):
    """A kind of origin. Its value is its label, which traces store, so a value must never change."""

    DEFAULT = "default"
    GIVEN = "given"  # in Python: to `Settings` or to `Settings.changed`
    USER_FILE = "settings.toml"
    SAVED_FOR_MODEL = "saved for this model"
    PRESET = "preset"  # its label also has the preset's name: see `preset_label`
    CONFIG_FILE = "--config"
    FLAG = "flag"
    MESSAGES_FILE = "--messages"
    SET_COMMAND = "/set"
    CONVERSATION = "the conversation"
    REQUEST = "the request"
    MCP = "--mcp"
    NO_TEMPLATE = "the model has no chat template"
    COMPARED_REPLY = "the compared reply"
    GENERATION_CONFIG = "generation_config.json"
    GGUF_SAMPLING = "the GGUF's general.sampling"
    OLLAMA_PARAMETERS = "Ollama's parameters"
    OLLAMA_SYSTEM = "Ollama's system layer"
    OLLAMA_ADAPTER = "Ollama's adapter layer"

    @classmethod
    def of(cls, label: str) -> "Origin | None":
        """The kind of origin that a label names. None if it is unknown, as in a trace from another version."""
        if label.startswith(f"{cls.PRESET} "):
            return cls.PRESET
        try:
            return cls(label)
        except ValueError:
            return None


# The places where a model's makers recommend settings.
MODEL_ORIGINS = (
    Origin.GENERATION_CONFIG,
    Origin.GGUF_SAMPLING,
    Origin.OLLAMA_PARAMETERS,
    Origin.OLLAMA_SYSTEM,
    Origin.OLLAMA_ADAPTER,
)


def preset_label(name: str) -> str:
    """The origin of the values that this preset sets."""
    return f"{Origin.PRESET} {name}"
