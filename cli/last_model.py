"""The model that the chat or `run` opened last."""

from contextlib import suppress

from tokenglass.cli.output import say
from tokenglass.configs import Settings
from tokenglass.engine.conversations.store import Store, StoreError
from tokenglass.engine.conversations.tree import absolute_model


def with_last_model(settings: Settings) -> Settings:
    """The settings with the last model, if they name neither a model nor a server."""
    store = Store()
    if settings.model or settings.url or not store.path.exists():
        return settings
    model = store.last_model()
    if not model:
        return settings
    say(f"note: Using the last model, {model}.")
    return settings.changed(model=model)


def remember_model(settings: Settings) -> None:
    model = absolute_model(settings)
    with suppress(StoreError):  # the reply is out, and a script must not fail for this
        if model and model != Store().last_model():
            Store().remember_model(model)
