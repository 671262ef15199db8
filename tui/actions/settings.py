"""Showing and changing the settings."""

from tokenglass.configs import SPECS, InputError, loader, one_line
from tokenglass.configs.origins import Origin, preset_label
from tokenglass.configs.schema import find
from tokenglass.engine import structured
from tokenglass.engine.events import Loaded
from tokenglass.tui.paths import typed_path
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.session import Session
from tokenglass.tui.setting_values import choices_for, format_value, format_with_origin, origin_note, parse_value
from tokenglass.tui.settings_summary import settings_summary

_WATCH_LEVELS = {  # in the order in which F6 goes through them
    "off": "Read nothing",
    "embeddings": "The input embeddings",
    "layers": "Also every layer; about 10% slower",
}
_MAX_SUGGESTED_VALUE = 20
_MAX_TOOL_DESCRIPTION = 80


async def change(chat: ChatScreen, assignment: str) -> None:
    """Change one setting. A name without a value shows the setting instead."""
    session = chat.session
    name, text = _split_assignment(assignment)
    spec = find(name)
    if not text:
        show(chat, name)
        return
    applied = await _apply(session, {spec.name: parse_value(spec, text)})
    if not applied:
        return
    settings = session.effective_settings()
    note = f"{spec.name} = {format_value(getattr(settings, spec.name))}"
    is_back_at_default = not settings.comes_from(spec.name, Origin.SET_COMMAND)
    if is_back_at_default:  # which may be the model's own
        note += origin_note(settings, spec.name)
    session.add_note(note)


def _split_assignment(assignment: str) -> tuple[str, str]:
    """The name and the value in `NAME VALUE`, `NAME=VALUE`, or `parameter NAME VALUE`."""
    first_word = assignment.split()[0]
    separator = "=" if "=" in first_word else " "
    name, _, value = assignment.removeprefix("parameter ").partition(separator)
    return name, value.strip()


async def _apply(session: Session, changes: dict[str, object]) -> bool:
    return await session.configure(session.settings.taking(changes, Origin.SET_COMMAND))


def suggest_names(_: str, session: Session) -> list[tuple[str, str]]:
    """Every setting, with its present value before its help."""
    suggestions = []
    for name, value in session.effective_settings().values().items():
        short_value = format_value(value)[:_MAX_SUGGESTED_VALUE]
        suggestions.append((name, f"{short_value:<9} {SPECS[name].help}"))
    return suggestions


def suggest_assignments(typed: str, session: Session) -> list[tuple[str, str]]:
    """The names of the settings, and after a name, the values that it takes."""
    typed_name, space, _ = typed.partition(" ")
    if not space:
        return [(f"{name} ", help) for name, help in suggest_names(typed, session)]
    if typed_name not in SPECS:
        return []
    return [(f"{typed_name} {choice}", "") for choice in choices_for(SPECS[typed_name])]


def show(chat: ChatScreen, name: str) -> None:
    """Show one setting with its help, or else the model and the values in force."""
    session = chat.session
    settings = session.effective_settings()
    if name:
        spec = find(name)
        value = format_with_origin(settings, spec.name)
        session.add_note(f"{spec.name} = {value}\n{spec.help} Takes {spec.accepts}.")
    else:
        session.add_note(settings_summary(settings, session.runner.loaded))


async def open_form(chat: ChatScreen, _: str) -> None:
    from tokenglass.tui.screens.settings import SettingsForm

    form = SettingsForm(chat.session)
    await chat.app.push_screen_wait(form)
    await _apply(chat.session, form.changes)


async def system_prompt(chat: ChatScreen, text: str) -> None:
    """Set the system prompt or turn it off, if a text is given. Then show the one in force."""
    session = chat.session
    if text:
        await _apply(session, {"system": None if text == "off" else text})
    system = session.effective_settings().system
    session.add_note(f"System prompt: {system}" if system else "No system prompt is set.")


async def offer_tools(chat: ChatScreen, argument: str) -> None:
    """Offer the model the tools in a file or in JSON, or none, if there is an argument. Then list those on offer."""
    session = chat.session
    if argument:
        await _apply(session, {"tools": _tools_setting(argument)})
    functions = structured.functions(session.request_settings())
    if not functions:
        session.add_note("No tools are offered. /tools FILE offers some, and starting with --mcp FILE runs a server's.")
        return
    rows = [f"Tools, with the choice {session.settings.tool_choice}:"]
    for name, function in functions.items():
        parameters = ", ".join(function["parameters"]["properties"])
        description = one_line(str(function["description"]), _MAX_TOOL_DESCRIPTION)
        rows.append(f"{name}({parameters})  [{_who_answers(session, name)}]  {description}")
    session.add_note("\n".join(rows))


def _who_answers(session: Session, tool: str) -> str:
    toolbox = session.toolbox
    if not toolbox or tool not in toolbox.tools:
        return "you give its result"
    server = toolbox.tools[tool].connection.name
    return f"{server} runs it" if tool in toolbox.allowed else f"{server} runs it, after your yes"


def _tools_setting(argument: str) -> str | None:
    if argument == "off":
        return None
    is_json = argument.startswith(("[", "{"))
    return argument if is_json else str(typed_path(argument))


async def use_preset(chat: ChatScreen, name: str) -> None:
    session = chat.session
    values = loader.read(loader.preset_file(name))
    applied = await session.configure(session.settings.taking(values, preset_label(name)))
    if applied:
        assignments = "  ".join(f"{key}={format_value(value)}" for key, value in values.items())
        session.add_note(f"Preset {name}: {assignments}")


def suggest_presets(_typed: str, _session: Session) -> list[tuple[str, str]]:
    return [(name, "") for name in loader.presets()]


async def set_watch_level(chat: ChatScreen, level: str) -> None:
    """Choose how much is read from the graph: this level, or else the next one."""
    session = chat.session
    loaded = session.runner.loaded
    if not loaded or loaded.remote:
        raise InputError("only a loaded local model can be watched")
    level = level or _next_watch_level(loaded)
    applied = await session.configure(session.settings.changed(watch=level))
    if applied:
        chat.toast(f"Watching: {level}.")


def _next_watch_level(loaded: Loaded) -> str:
    if loaded.watch_ends:  # only the start of each reply is read, so the next step up is the same level throughout
        return loaded.watch
    levels = list(_WATCH_LEVELS)
    return levels[(levels.index(loaded.watch) + 1) % len(levels)]


def suggest_watch_levels(_typed: str, _session: Session) -> list[tuple[str, str]]:
    return list(_WATCH_LEVELS.items())
