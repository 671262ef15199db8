"""Every command, once. Keys, completion, the palette and the help screen derive from this table."""

import difflib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from tokenglass.configs import SPECS, InputError
from tokenglass.configs.schema import find
from tokenglass.tui.actions import conversations, images, insight, messages, settings, view
from tokenglass.tui.paths import files
from tokenglass.tui.screens.chat import Chat
from tokenglass.tui.session import Session
from tokenglass.tui.values import options
from tokenglass.tui.widgets.completions import Completion
from tokenglass.tui.widgets.composer import COMMAND


@dataclass(frozen=True)
class Command:
    usage: str  # the name, then any argument: in brackets if it may be left out
    help: str
    run: Callable[[Chat, str], Awaitable[None] | None]
    key: str = ""  # works anywhere in the chat
    letter: str = ""  # works on the selected message
    values: Callable[[str, Session], Iterable[tuple[str, str]]] | None = None  # arguments to offer, with their help

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0]

    @property
    def keys(self) -> str:
        return f"{key_label(self.key):<7}" * bool(self.key) + key_label(self.letter)

    @property
    def needs_argument(self) -> bool:
        return self.usage.partition(" ")[2][:1].isupper()


def _help(chat: Chat, _: str) -> None:
    from tokenglass.tui.screens.help import Help

    listed = {title: [(c.keys, c.usage, c.help) for c in group] for title, group in GROUPS.items()}
    chat.app.push_screen(Help(chat.session, listed))


GROUPS = {
    "Messages": (
        Command("regen", "Write the reply again, as a new version", messages.regenerate, "ctrl+r", "r"),
        Command("continue", "Let the reply go on from where it ended", messages.resume, letter="c"),
        Command("edit", "Change your message, as a new version", messages.edit, letter="e"),
        Command("prev", "Show the previous version of a message", messages.previous, letter="left,h"),
        Command("next", "Show the next version of a message", messages.following, letter="right,l"),
        Command("copy", "Copy the message", messages.copy, letter="y"),
        Command("code [N]", "Copy a code block of the reply", messages.copy_code, letter="Y"),
        Command("file PATH", "Attach a text file to your message", messages.attach, values=files),
        Command(
            "image PATH", "Show the model an image; or paste or drop its path", images.command, values=images.candidates
        ),
        Command("say TEXT", "Write to the model instead of giving a tool's result", messages.say),
        Command("editor", "Write your message in $EDITOR", messages.editor, "ctrl+g"),
    ),
    "Inside the model": (
        Command("tokens", "Inspect the reply's tokens, and branch from one", insight.tokens, "ctrl+t", "t"),
        Command("prompt", "Show the exact prompt", insight.prompt, letter="p"),
        Command("why [--original SOURCE]", "Explain the reply", insight.why, "f5", "w"),
        Command("doctor [FLAGS]", "Check this model, with the flags of `tokenglass doctor`", insight.doctor),
        Command("diagnostics", "Show or hide the decode buffers and embedding path", view.diagnostics, "f3"),
        Command("watch [LEVEL]", "Choose what is read from the graph", settings.watch, "f6", values=settings.levels),
        Command("log", "Show llama.cpp's log", insight.log),
    ),
    "Model and settings": (
        Command("model [MODEL]", "Switch model", settings.model, "ctrl+l"),
        Command("set NAME VALUE", "Change a setting", settings.change, values=settings.assignments),
        Command("show [NAME]", "Show the model and the settings", settings.show, values=settings.names),
        Command("settings", "Open the settings form", settings.form, "f4"),
        Command("system [TEXT|off]", "Show or set the system prompt", settings.system),
        Command("tools [FILE|off]", "List the tools, or offer those in a file", settings.tools, values=files),
        Command("preset NAME", "Use a preset", settings.preset, values=settings.presets),
        Command("reload", "Start the engine again", settings.reload),
    ),
    "Conversations": (
        Command("clear", "Start a new conversation with an empty cache", conversations.clear, "ctrl+n"),
        Command("open [WORDS]", "Search, resume, rename and delete conversations", conversations.browse, "ctrl+o"),
        Command("rename TITLE", "Name this conversation", conversations.rename),
        Command("export [FILE]", "Write it as Markdown, or as messages to a .json file", conversations.export),
    ),
    "View": (
        Command("panels", "Show or hide the panels", view.panels, "f2"),
        Command("raw", "Switch between Markdown and the raw text", view.raw, letter="m"),
        Command("fold", "Unfold or fold reasoning, or a long message", view.fold, letter="space"),
        Command("theme [NAME]", "Switch between dark and light", view.theme),
        Command("help", "List the keys and commands", _help, "f1", "question_mark"),
        Command("bye", "Quit", view.leave, "ctrl+q"),
    ),
}
TABLE = [command for group in GROUPS.values() for command in group]
BY_NAME = {command.name: command for command in TABLE}
_ALIASES = {"quit": "bye", "exit": "bye", "new": "clear", "resume": "open", "retry": "regen"}


def key_label(key: str) -> str:
    key = key.partition(",")[0]
    return {"left": "←", "right": "→", "question_mark": "?"}.get(key, key.title() if len(key) > 1 else key)


def is_command(text: str) -> bool:
    return COMMAND.fullmatch(text) is not None


def _setting(word: str) -> Command | None:
    """Any setting's name or flag works as a command. A switch that is spelt as a flag needs no value."""
    switch = next(
        ((s, on) for s in SPECS.values() for flag, on in s.switches.items() if flag in (word, f"--{word}")), None
    )
    try:
        spec = switch[0] if switch else find(word)
    except InputError:
        return None
    bare = str(switch[1]) if switch and (word.startswith("-") or not switch[1]) else ""
    return Command(
        f"{word} [VALUE]",
        spec.help,
        lambda chat, value: settings.change(chat, f"{spec.name} {value or bare}"),
        values=lambda *_: ((each, "") for each in options(spec)),
    )


def named(text: str) -> Command | None:
    match = COMMAND.fullmatch(text)
    return (BY_NAME.get(_ALIASES.get(match[1], match[1])) or _setting(match[1])) if match else None


def is_partial(text: str) -> bool:
    """Whether a completion leaves more to type."""
    return text.endswith((" ", "/"))


def complete(text: str, session: Session) -> list[Completion]:
    if not (match := COMMAND.fullmatch(text)) or "\n" in text:
        return []
    if match[2] is None:
        found = [command for command in TABLE if command.name.startswith(match[1])]
        others = (name for name in SPECS if not found and name.startswith(match[1].replace("-", "_")))
        found += filter(None, map(_setting, list(others))) if not named(text) else []
        return [Completion(f"/{c.name}{' ' * c.needs_argument}", f"/{c.usage}", c.help) for c in found]
    if not (command := named(text)) or not command.values:
        return []
    values = command.values(match[2], session)
    return [Completion(f"/{command.name} {v}", v.strip(), help) for v, help in values if v.startswith(match[2])]


def execute(chat: Chat, text: str) -> Awaitable[None] | None:
    word, *rest = text.split(maxsplit=1)
    if not (command := named(text)):
        flags = (flag.lstrip("-") for spec in SPECS.values() for flag in spec.flags)
        close = difflib.get_close_matches(word[1:], [*BY_NAME, *SPECS, *flags], 1)
        advice = f"did you mean /{close[0]}?" if close else "F1 lists them, and // starts a message with a slash"
        raise InputError(f"there is no command {word}; {advice}")
    if command.needs_argument and not rest:
        chat.write(f"{word} ")
        return None
    if rest and command.usage == command.name:
        raise InputError(f"{word} takes nothing after it")
    chat.composer.accept()
    chat.write()
    return command.run(chat, "".join(rest).strip())
