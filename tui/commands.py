"""Every slash command, declared once. Keys, completion, the palette and the help page derive from this table."""

import difflib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from tokenglass.configs import SPECS, InputError
from tokenglass.configs.schema import find
from tokenglass.configs.spec import Spec
from tokenglass.tui.actions import compare, conversations, files, images, inspection, messages, models, settings, view
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.session import Session
from tokenglass.tui.setting_values import choices_for
from tokenglass.tui.widgets.completions import Completion
from tokenglass.tui.widgets.composer import COMMAND_SYNTAX

_KEY_SYMBOLS = {"left": "←", "right": "→", "question_mark": "?"}


@dataclass(frozen=True)
class SlashCommand:
    """A command with its keys. Those are spelt as Textual spells them, with commas between alternatives."""

    usage: str  # the name, then any argument in capitals: in brackets if it may be left out
    help: str
    run: Callable[[ChatScreen, str], Awaitable[None] | None]
    key: str = ""  # works anywhere in the chat
    message_key: str = ""  # works on the selected message
    suggest: Callable[[str, Session], Iterable[tuple[str, str]]] | None = None  # arguments to offer, with their help

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0]

    @property
    def takes_argument(self) -> bool:
        return self.usage != self.name

    @property
    def needs_argument(self) -> bool:
        argument = self.usage.partition(" ")[2]
        return self.takes_argument and not argument.startswith("[")

    @property
    def key_labels(self) -> str:
        """Both keys, as the help page shows them."""
        if self.key:
            return f"{key_label(self.key):<7}{key_label(self.message_key)}"
        return key_label(self.message_key)


def _show_help(chat: ChatScreen, _: str) -> None:
    from tokenglass.tui.screens.help import CommandHelp, HelpPage

    groups = {}
    for title, group in _GROUPS.items():
        groups[title] = [CommandHelp(command.key_labels, command.usage, command.help) for command in group]
    chat.app.push_screen(HelpPage(chat.session, groups))


_GROUPS = {
    "Messages": (
        SlashCommand(
            "regen", "Write the reply again, as a new version", messages.regenerate, key="ctrl+r", message_key="r"
        ),
        SlashCommand("continue", "Let the reply go on from where it ended", messages.continue_reply, message_key="c"),
        SlashCommand("edit", "Change your message, as a new version", messages.edit, message_key="e"),
        SlashCommand("prev", "Show the previous version of a message", messages.previous_version, message_key="left,h"),
        SlashCommand("next", "Show the next version of a message", messages.next_version, message_key="right,l"),
        SlashCommand(
            "compare [MODEL] [FLAGS]", "Answer again with these, side by side", compare.compare, message_key="v"
        ),
        SlashCommand("copy", "Copy the message", messages.copy, message_key="y"),
        SlashCommand("code [N]", "Copy a code block of the reply", messages.copy_code, message_key="Y"),
        SlashCommand(
            "file PATHS", "Attach text files, PDFs, a folder or a glob", files.attach_named, suggest=files.suggest_files
        ),
        SlashCommand(
            "image PATH",
            "Show the model an image; or paste or drop its path",
            images.attach_named,
            suggest=images.suggest_images,
        ),
        SlashCommand("say TEXT", "Write to the model instead of giving a tool's result", messages.say),
        SlashCommand("editor", "Write your message in $EDITOR", messages.open_editor, key="ctrl+g"),
    ),
    "Inside the model": (
        SlashCommand(
            "tokens",
            "Inspect the reply's tokens, and branch from one",
            inspection.inspect_tokens,
            key="ctrl+t",
            message_key="t",
        ),
        SlashCommand("stats", "Plot the turns, and show what fills the context", inspection.show_stats, key="f8"),
        SlashCommand("prompt", "Show the exact prompt", inspection.show_prompt, message_key="p"),
        SlashCommand("why [--original SOURCE]", "Explain the reply", inspection.explain, key="f5", message_key="w"),
        SlashCommand("slow", "Explain the reply's speed", inspection.explain_speed, key="f7", message_key="s"),
        SlashCommand(
            "doctor [FLAGS]", "Check this model, with the flags of `tokenglass doctor`", inspection.run_doctor
        ),
        SlashCommand(
            "diagnostics", "Show or hide the decode buffers and embedding path", view.cycle_diagnostics, key="f3"
        ),
        SlashCommand(
            "watch [LEVEL]",
            "Choose what is read from the graph",
            settings.set_watch_level,
            key="f6",
            suggest=settings.suggest_watch_levels,
        ),
        SlashCommand("log", "Show llama.cpp's log", inspection.show_log),
    ),
    "Model and settings": (
        SlashCommand("model [MODEL]", "Switch model", models.choose_model, key="ctrl+l"),
        SlashCommand("sampling", "Step the samplers, and see what they do", inspection.adjust_sampling, key="ctrl+s"),
        SlashCommand("set NAME VALUE", "Change a setting", settings.change, suggest=settings.suggest_assignments),
        SlashCommand("show [NAME]", "Show the model and the settings", settings.show, suggest=settings.suggest_names),
        SlashCommand("settings", "Open the settings form", settings.open_form, key="f4"),
        SlashCommand("system [TEXT|off]", "Show or set the system prompt", settings.system_prompt),
        SlashCommand(
            "tools [FILE|off]",
            "List the tools, or offer those in a file",
            settings.offer_tools,
            suggest=files.suggest_files,
        ),
        SlashCommand("preset NAME", "Use a preset", settings.use_preset, suggest=settings.suggest_presets),
        SlashCommand("reload", "Start the engine again", models.reload),
    ),
    "Conversations": (
        SlashCommand("clear", "Start a new conversation with an empty cache", conversations.clear, key="ctrl+n"),
        SlashCommand(
            "open [WORDS]", "Search, resume, rename and delete conversations", conversations.browse, key="ctrl+o"
        ),
        SlashCommand("rename TITLE", "Name this conversation", conversations.rename),
        SlashCommand("export [FILE]", "Write it as Markdown, or as messages to a .json file", conversations.export),
    ),
    "View": (
        SlashCommand("panels", "Show or hide the panels", view.toggle_panels, key="f2"),
        SlashCommand("raw", "Switch between Markdown and the raw text", view.toggle_raw, message_key="m"),
        SlashCommand("fold", "Unfold or fold reasoning, or a long message", view.toggle_fold, message_key="space"),
        SlashCommand("theme [NAME]", "Switch between dark and light", view.switch_theme),
        SlashCommand("help", "List the keys and commands", _show_help, key="f1", message_key="question_mark"),
        SlashCommand("bye", "Quit", view.quit_chat, key="ctrl+q"),
    ),
}
COMMANDS = {command.name: command for command in chain.from_iterable(_GROUPS.values())}
_ALIASES = {"quit": "bye", "exit": "bye", "new": "clear", "resume": "open", "retry": "regen"}


def key_label(keys: str) -> str:
    """The first of a binding's keys as the user reads it, such as Ctrl+R. A single letter keeps its case."""
    key = keys.partition(",")[0]
    if key in _KEY_SYMBOLS:
        return _KEY_SYMBOLS[key]
    return key.title() if len(key) > 1 else key


def find_command(text: str) -> SlashCommand | None:
    """The command that an input names, by its own name, an alias, or a setting's name or flag."""
    match = COMMAND_SYNTAX.fullmatch(text)
    if not match:
        return None
    word = match["name"]
    return COMMANDS.get(_ALIASES.get(word, word)) or _setting_command(word)


def _setting_command(word: str) -> SlashCommand | None:
    """A command that changes the setting with this name or flag, as in `/temp 0.5`."""
    try:
        spec, implied_value = _find_setting(word)
    except InputError:
        return None

    def change(chat: ChatScreen, value: str) -> Awaitable[None]:
        return settings.change(chat, f"{spec.name} {value or implied_value}")

    def suggest_choices(_typed: str, _session: Session) -> list[tuple[str, str]]:
        return [(choice, "") for choice in choices_for(spec)]

    return SlashCommand(f"{word} [VALUE]", spec.help, change, suggest=suggest_choices)


def _find_setting(word: str) -> tuple[Spec, str]:
    """The setting that a word names, and the value that the word implies, if any. Raises InputError.

    A switch needs no value if it is spelt with its dashes, as `--ignore-eos`, or in the negative, as `no-ignore-eos`.
    """
    for spec in SPECS.values():
        for flag, turns_on in spec.switches.items():
            if flag in (word, f"--{word}"):
                implies_value = word.startswith("-") or not turns_on
                return spec, str(turns_on) if implies_value else ""
    return find(word), ""


def complete(text: str, session: Session) -> list[Completion]:
    """How an input could go on: to a command's name, or after the name, to one of its arguments."""
    match = COMMAND_SYNTAX.fullmatch(text)
    if not match or "\n" in text:
        return []
    typed_argument = match["argument"]
    if typed_argument is None:
        return [_name_completion(command) for command in _commands_starting_with(match["name"])]
    command = find_command(text)
    if not command or not command.suggest:
        return []
    return [
        Completion(text=f"/{command.name} {argument}", label=argument.strip(), help=help)
        for argument, help in command.suggest(typed_argument, session)
        if argument.startswith(typed_argument)
    ]


def _commands_starting_with(start: str) -> list[SlashCommand]:
    """The commands with such a name. If there is none, and `start` is no whole alias or flag either, the settings."""
    commands = [command for command in COMMANDS.values() if command.name.startswith(start)]
    if commands or find_command(f"/{start}"):
        return commands
    setting_start = start.replace("-", "_")
    setting_commands = [_setting_command(name) for name in SPECS if name.startswith(setting_start)]
    return [command for command in setting_commands if command]


def _name_completion(command: SlashCommand) -> Completion:
    text = f"/{command.name} " if command.needs_argument else f"/{command.name}"
    return Completion(text, label=f"/{command.usage}", help=command.help)


def execute(chat: ChatScreen, text: str) -> Awaitable[None] | None:
    """Run the command in the input, and return what is left to await of it. Raises InputError.

    A command that lacks its argument stays in the input.
    """
    if "\0" in text:  # no path can hold one, and Python's functions raise ValueError on it
        raise InputError("a command cannot hold a NUL character")
    word, *rest = text.split(maxsplit=1)
    argument = "".join(rest).strip()
    command = find_command(text)
    if not command:
        raise InputError(f"there is no command {word}; {_advice_for_unknown(word.removeprefix('/'))}")
    if command.needs_argument and not argument:
        chat.focus_input(f"{word} ")
        return None
    if argument and not command.takes_argument:
        hint = f"; for the setting of that name, use /set {command.name} {argument}" if command.name in SPECS else ""
        raise InputError(f"{word} takes nothing after it{hint}")
    chat.composer.accept()
    chat.focus_input()
    return command.run(chat, argument)


def _advice_for_unknown(name: str) -> str:
    known_names = [*COMMANDS, *SPECS]
    for spec in SPECS.values():
        known_names += [flag.lstrip("-") for flag in spec.flags]
    close_names = difflib.get_close_matches(name, known_names, n=1)
    if close_names:
        return f"did you mean /{close_names[0]}?"
    return "F1 lists them, and // starts a message with a slash"
