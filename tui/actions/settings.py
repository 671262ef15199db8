"""Choosing the model and the settings."""

import os
from collections.abc import Iterator

from tokenglass.configs import SPECS, InputError, loader, one_line, size
from tokenglass.configs.origins import Origin, preset_label
from tokenglass.configs.schema import DEFAULT, MODEL_BOUND, find
from tokenglass.engine import structured
from tokenglass.tui.actions.messages import typed_path
from tokenglass.tui.screens.chat import Chat
from tokenglass.tui.session import Session
from tokenglass.tui.values import options, parsed, sourced, spelt

_LEVELS = {"off": "Read nothing", "embeddings": "The input embeddings", "layers": "Also every layer; about 10% slower"}
_TINY = (
    "This is the starter model. It is tiny: quick, but often wrong. "
    "For better answers, try /model ggml-org/Qwen3.5-0.8B-GGUF (under 1 GB), or Ctrl+L for more."
)


async def change(chat: Chat, text: str) -> None:
    name, _, value = text.removeprefix("parameter ").replace("=", " ", "=" in text.split()[0]).partition(" ")
    spec, session = find(name), chat.session
    if not value.strip():
        return show(chat, name)
    if await session.configure(session.settings.taking({spec.name: parsed(spec, value.strip())}, Origin.SET_COMMAND)):
        session.say(f"{spec.name} = {sourced(session.advised(), spec.name).removesuffix(' (/set)')}")


def names(_: str, session: Session) -> Iterator[tuple[str, str]]:
    for name, value in session.advised().values().items():
        yield name, f"{spelt(value)[:20]:<9} {SPECS[name].help}"


def assignments(typed: str, session: Session) -> Iterator[tuple[str, str]]:
    name, space, _ = typed.partition(" ")
    if not space:
        yield from ((f"{each} ", help) for each, help in names(typed, session))
    elif name in SPECS:
        yield from ((f"{name} {value}", "") for value in options(SPECS[name]))


def show(chat: Chat, name: str) -> None:
    session, loaded = chat.session, chat.session.runner.loaded
    if name:
        spec = find(name)
        value = sourced(session.advised(), spec.name)
        return session.say(f"{spec.name} = {value}\n{spec.help} Takes {spec.accepts}.")
    rows, settings = [], session.advised()
    if loaded:
        facts = loaded.name, loaded.architecture, loaded.quantisation, loaded.size and size(loaded.size), loaded.build
        rows += [" · ".join(fact for fact in facts if fact), loaded.source]
    for group in ("Runtime", "Offload", "Sampling", "Prompt", "Recording"):
        pairs = (f"{key}={sourced(settings, key, 60)}" for key in settings.values(group))
        rows.append(f"{group}: {'  '.join(pairs)}")
    session.say("\n".join(rows))


async def form(chat: Chat, _: str) -> None:
    from tokenglass.tui.screens.settings import SettingsForm

    screen = SettingsForm(chat.session)
    await chat.app.push_screen_wait(screen)
    await chat.session.configure(chat.session.settings.taking(screen.changes, Origin.SET_COMMAND))


async def system(chat: Chat, text: str) -> None:
    session = chat.session
    if text:
        await session.configure(
            session.settings.taking({"system": None if text == "off" else text}, Origin.SET_COMMAND)
        )
    now = session.advised()
    session.say(f"System prompt: {now.system}" if now.system else "No system prompt is set.")


async def tools(chat: Chat, text: str) -> None:
    session = chat.session
    if text:
        given = None if text == "off" else text if text[0] in "[{" else str(typed_path(text))
        await session.configure(session.settings.taking({"tools": given}, Origin.SET_COMMAND))
    rows = [
        f"{name}({', '.join(each['parameters']['properties'])})  {one_line(str(each['description']), 80)}"
        for name, each in structured.functions(session.settings).items()
    ]
    title = f"Tools, with the choice {session.settings.tool_choice}. You give each result; none is run."
    session.say("\n".join([title, *rows]) if rows else "No tools are offered. /tools FILE offers some.")


async def preset(chat: Chat, name: str) -> None:
    values = loader.read(loader.preset_file(name))
    if await chat.session.configure(chat.session.settings.taking(values, preset_label(name))):
        chat.session.say(f"Preset {name}: " + "  ".join(f"{key}={spelt(value)}" for key, value in values.items()))


def presets(typed: str, _: Session) -> Iterator[tuple[str, str]]:
    return ((name, "") for name in loader.presets())


async def watch(chat: Chat, level: str) -> None:
    session, order = chat.session, list(_LEVELS)
    if not (loaded := session.runner.loaded) or loaded.remote:
        raise InputError("only a loaded local model can be watched")
    level = level or order[(order.index(loaded.watch) + (not loaded.watch_ends)) % len(order)]
    if await session.configure(session.settings.changed(watch=level)):
        chat.tell(f"Watching: {level}.")


def levels(typed: str, _: Session) -> Iterator[tuple[str, str]]:
    yield from _LEVELS.items()


async def model(chat: Chat, name: str) -> None:
    session = chat.session
    session.require_idle()
    url = session.settings.url if name else None
    if not name:
        from tokenglass.tui.screens.models import Models

        recent = await session.archive.attempt(lambda store: store.recent_models()) or []
        choice = await chat.app.push_screen_wait(Models(session, recent))
        name = choice.spec if choice else ""
    if name and await _switch(session, name, url):
        _warn_if_tiny(session)
    elif name and not session.runner.loaded:
        session.say("Ctrl+L chooses another model.")


async def _switch(session: Session, name: str, url: str | None) -> bool:
    """Load another model, without the settings that were chosen for the present one. A base model stays raw."""
    from tokenglass.engine.models.sources.naming import same_but_for_quant

    before = session.settings
    bound = [key for key in MODEL_BOUND if getattr(before, key) != SPECS[key].default]
    if not before.model or same_but_for_quant(before.model, name):
        bound = []
    if not await session.configure(before.changed(dict.fromkeys(bound, DEFAULT), model=name, url=url)):
        return False
    if "raw" in bound and session.runner.loaded and session.runner.loaded.has_template is False:
        kept: dict[str, bool] = {key: True for key in ("raw", "special") if key in bound}
        await session.configure(session.settings.taking(kept, before.origin("raw")))
        bound = [key for key in bound if key not in kept]
    if bound:
        session.say(f"Unset, because they were for the other model: {', '.join(bound)}.")
    return True


async def reload(chat: Chat, _: str) -> None:
    session = chat.session
    session.require_idle()
    if engine := session.runner.engine:
        await session.runner.run(session.settings, lambda *_: engine.close())
    await session.load()


async def begin(chat: Chat, starter: bool) -> None:
    """Load the model that was asked for, or else the last one; failing both, the starter or the user's pick."""
    from tokenglass.engine.models.sources.stores import STARTER

    session = chat.session
    if not (session.settings.model or session.settings.url):
        known = session.conversation.model, await session.archive.attempt(lambda store: store.last_model())
        present = (each for each in known if each and (os.path.exists(each) or not os.path.isabs(each)))
        if not (name := next(present, STARTER if starter else None)):
            return await model(chat, "")
        session.settings = session.settings.changed(model=name)
    if await session.load():
        _warn_if_tiny(session)
        _mention_earlier_settings(session)
    else:
        session.say("/reload tries again, and Ctrl+L chooses another model.")


def _mention_earlier_settings(session: Session) -> None:
    """A resumed conversation does not bring back what depends on the machine, and flags given now win."""
    path, now = session.conversation.path, session.advised().values("Runtime", "Sampling")
    earlier = path[-1].details.get("settings", {}) if path else {}
    same = {name: list(value) if isinstance(value, tuple) else value for name, value in now.items()}
    if other := [f"{name} {earlier[name]}" for name in now if earlier.get(name, same[name]) != same[name]]:
        session.say(f"The last reply here used other settings: {', '.join(other)}. /set changes them.")


def _warn_if_tiny(session: Session) -> None:
    if "SmolLM2-135M" in (session.settings.model or "") and not session.conversation.entries:
        session.say(_TINY)
