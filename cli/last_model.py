"""The model that the chat or `run` opened last."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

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


@contextmanager
def forgetting_last_model_if_gone() -> Iterator[None]:
    """If the block removes the last model, keep the next start from downloading it again unasked."""
    from tokenglass.engine.models.sources.removal import is_installed

    store = Store()
    model = None
    with suppress(StoreError):
        model = store.last_model() if store.path.exists() else None
    was_installed = model is not None and is_installed(model)
    yield
    if model and was_installed and not is_installed(model):
        with suppress(StoreError):
            store.forget_last_model()
