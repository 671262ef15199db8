"""The chat's words for a message that does not fit. The engine's own name flags."""

from tokenglass.engine.errors import ContextBound, PromptTooLong

_MORE_ROOM: dict[ContextBound, str] = {
    "setting": "raise context in the settings (F4)",
    "memory": "free some memory and /reload",
    "training": "choose a model with a longer context (Ctrl+L)",
}


def too_long(error: PromptTooLong) -> str:
    remedy = "Shorten it or take a file out"
    if error.image_rows:
        remedy = f"Its images take {error.image_rows:,} of them. Take one out, lower image_max_tokens (F4)"
    return (
        f"Not sent: this turn needs {error.needed:,} tokens, and the context holds {error.context:,}. "
        f"{remedy}, or {_MORE_ROOM[error.bound]}."
    )
