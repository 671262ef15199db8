"""Choosing the model, and loading it."""

from tokenglass.configs import SPECS, Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, MODEL_BOUND
from tokenglass.engine.conversations.entry import Entry, as_stored
from tokenglass.tui.paths import is_missing_file
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.session import Session

_TINY_MODEL = "SmolLM2-135M"
_TINY_MODEL_WARNING = (
    "This is the starter model. It is tiny: quick, but often wrong. "
    "For better answers, try /model ggml-org/Qwen3.5-0.8B-GGUF (under 1 GB), or Ctrl+L for more."
)
_BASE_MODEL_SETTINGS = ("raw", "special")


async def load_first_model(chat: ChatScreen, *, use_starter: bool) -> None:
    """Load the model that was asked for, or else the last one; failing both, the starter or the user's pick."""
    from tokenglass.engine.models.sources.stores import STARTER

    session = chat.session
    if not session.settings.model and not session.settings.url:
        model = await _remembered_model(session)
        if not model and use_starter:
            model = STARTER
        if not model:
            await choose_model(chat, "")
            return
        session.settings = session.settings.changed(model=model)
    resumed_path = session.conversation.path  # the user may send a message while the model loads
    load_worked = await session.load()
    if load_worked:
        _warn_if_tiny(session)
        _mention_earlier_settings(session, resumed_path)
    else:
        offer = "F5 finds out why, " if session.failed_load else ""
        session.add_note(f"{offer}/reload tries again, and Ctrl+L chooses another model.")


async def _remembered_model(session: Session) -> str | None:
    """The conversation's model, or else the one that was used last, unless its file is gone."""
    conversation_model = session.conversation.model
    last_model = await session.store.attempt(lambda store: store.last_model())
    for model in (conversation_model, last_model):
        if model and not is_missing_file(model):
            return model
    return None


def _mention_earlier_settings(session: Session, path: list[Entry]) -> None:
    """Name the settings in which a resumed conversation's last reply differs from those in force.

    Resuming does not bring back what depends on the machine, and flags that were given now win.
    """
    earlier = path[-1].details.get("settings", {}) if path else {}
    differences = []
    for name, value in session.effective_settings().values("Runtime", "Sampling").items():
        if name in earlier and earlier[name] != as_stored(value):
            differences.append(f"{name} {earlier[name]}")
    if differences:
        session.add_note(f"The last reply here used other settings: {', '.join(differences)}. /set changes them.")


def _warn_if_tiny(session: Session) -> None:
    if _TINY_MODEL in (session.settings.model or "") and not session.conversation.entries:
        session.add_note(_TINY_MODEL_WARNING)


async def choose_model(chat: ChatScreen, model: str) -> None:
    """Switch to the named model, on the same endpoint if there is one. With no name, to a local one from the picker."""
    session = chat.session
    session.require_idle()
    if model:
        url = session.settings.url
    else:
        url = None
        model = await pick_model(chat)
        if not model:
            return
    switched = await _switch_model(session, model, url)
    if switched:
        _warn_if_tiny(session)
    elif not session.runner.loaded:
        session.add_note("Ctrl+L chooses another model.")


async def pick_model(chat: ChatScreen) -> str:
    """The model that the user picks, as -m would take it. It is empty if they pick none."""
    from tokenglass.tui.screens.models import ModelPicker

    recent = await chat.session.store.attempt(lambda store: store.recent_models()) or []
    option = await chat.app.push_screen_wait(ModelPicker(chat.session, recent))
    return option.spec if option else ""


async def _switch_model(session: Session, model: str, url: str | None) -> bool:
    """Load another model, without the settings that were chosen for the present one. A base model stays raw."""
    earlier = session.settings
    unset = settings_to_unset(earlier, model)
    applied = await session.configure(earlier.changed(dict.fromkeys(unset, DEFAULT), model=model, url=url))
    if not applied:
        return False
    loaded = session.runner.loaded
    is_base_model = loaded is not None and loaded.has_template is False
    if "raw" in unset and is_base_model:
        restored = {name: True for name in _BASE_MODEL_SETTINGS if name in unset}
        await session.configure(session.settings.taking(restored, earlier.origin("raw")))
        unset = [name for name in unset if name not in restored]
    if unset:
        session.add_note(f"Unset, because they were for the other model: {', '.join(unset)}.")
    return True


def settings_to_unset(settings: Settings, new_model: str) -> list[str]:
    """The settings that were chosen for the present model. Another quantisation of that model keeps them."""
    from tokenglass.engine.models.sources.model_names import same_but_for_quant

    if not settings.model or same_but_for_quant(settings.model, new_model):
        return []
    chosen = [name for name in MODEL_BOUND if not settings.comes_from(name, Origin.NO_TEMPLATE)]
    return [name for name in chosen if getattr(settings, name) != SPECS[name].default]


async def reload(chat: ChatScreen, _: str) -> None:
    """End the worker, if one runs, and load the model again."""
    session = chat.session
    session.require_idle()
    engine = session.runner.engine
    if engine:
        await session.runner.run(session.settings, lambda _backend, _listener: engine.close())
    await session.load()
