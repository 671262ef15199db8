"""The command of a --launch: which of its words are the server's own flags and variables, and changing only those.

The rest is left as it was typed: a build before it, a wrapper such as `taskset -c 0`, or docker's own flags.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.remote.llama_flags import setting_of
from tokenglass.engine.remote.server_program import is_known_server, position_of_server, program_name, runs_in_container
from tokenglass.engine.remote.shell_words import Word, simple_commands

PORT = "{port}"
MODEL_FLAGS = ("-m", "--model")

_SHELLS = ("sh", "bash", "dash", "zsh")

# The variables that are plainly for a server, wherever they are set.
_SERVER_VARIABLES = re.compile(
    r"(LLAMA|GGML|OLLAMA|VLLM|HSA|NCCL)_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|ONEAPI_DEVICE_SELECTOR"
)
# Without one of these it would be another server: with another model, at another address, or open to others.
_ESSENTIAL_FLAG = re.compile(
    r"-(m|mu|a|hf|hfr|hff|dr)|--(model|model-url|model-path|models-dir|models-preset|hf-repo|hf-file|docker-repo|alias"
    r"|served-model-name|host|port|offline|config|api-prefix|api-key-file|password|ssl.*|(?!spec-).*-default)"
)
_ESSENTIAL_VARIABLE = re.compile(
    r"(\w+_)?(PATH|HOME|HOST|PORT|MODELS?|MODEL_URL|MODELS_\w+|CACHE|HF_\w+|ALIAS|OFFLINE|NO_CLOUD|ORIGINS|SSL_\w+"
    r"|API_KEY\w*|PROXY)"
)


@dataclass(frozen=True)
class Option:
    """A flag with its values, or a variable with its value."""

    name: str
    value: str  # without quotes; empty for a switch
    typed: str
    span: tuple[int, int] | None  # in the command; None for a variable that it inherits
    is_plain: bool = True  # nothing but the server can be meant by it

    def __str__(self) -> str:
        return without_secrets(self.typed)

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("-")

    @property
    def is_essential(self) -> bool:
        if PORT in self.typed or str(self) != self.typed:
            return True
        return bool((_ESSENTIAL_FLAG if self.is_flag else _ESSENTIAL_VARIABLE).fullmatch(self.name))


class CommandLine:
    def __init__(self, text: str) -> None:
        self.text = text
        self.options: list[Option] = []
        self._end: int | None = None  # where a new flag goes, if the server's command was found
        self._read(0, len(text))
        named = {option.name for option in self.options}
        for name, value in os.environ.items():
            if _SERVER_VARIABLES.fullmatch(name) and name not in named:
                self.options.append(self._variable(f"{name}={value}", span=None, only_for_server=False))

    @property
    def takes_more_flags(self) -> bool:
        return self._end is not None

    @property
    def removable(self) -> list[Option]:
        return [option for option in self.options if option.is_plain and not option.is_essential]

    @property
    def arguments(self) -> list[str]:
        """Each of the server's flags, followed by its value if it has one."""
        return [word for option in self.options if option.is_flag for word in (option.name, option.value) if word]

    def value(self, *spellings: str) -> str | None:
        """The last value of a flag with these spellings. It is empty if the flag has none, and None if it is absent."""
        values = [option.value for option in self.options if option.name in spellings]
        return values[-1] if values else None

    def without(self, options: Iterable[Option], adding: Sequence[str] = ()) -> str:
        """The command without these options, and with these words after the server's flags."""
        options = list(options)
        text = self.text
        if self._end is not None:
            text = text[: self._end] + "".join(f" {words}" for words in adding) + text[self._end :]
        for start, end in sorted((option.span for option in options if option.span), reverse=True):
            before = re.sub(r"([ \t]|\\\n)+$", "", text[:start])
            text = before + text[end:] if before else text[end:].lstrip()
        unset = [option.name for option in options if not option.is_flag and option.name in os.environ]
        return _unsetting(unset) + text

    def changed(self, values: Mapping[tuple[str, ...], str | None]) -> str:
        """The command with other values for flags, each given with its spellings. None leaves a flag out."""
        replaced = [option for option in self.options if any(option.name in spellings for spellings in values)]
        return self.without(replaced, [f"{spellings[0]} {value}" for spellings, value in values.items() if value])

    def _read(self, start: int, end: int) -> None:
        """Find the server's command in a part of the line: the last that has the port, or the last of all."""
        commands = simple_commands(self.text, start, end)
        with_port = [words for words in commands if any(PORT in word.typed for word in words)]
        if not with_port:
            return
        only_sets_variables = all(word.assigned_name or word.text == "export" for word in with_port[-1])
        words = commands[-1] if only_sets_variables else with_port[-1]
        for earlier in commands[: commands.index(words)]:
            if earlier[0].text == "export":
                self._read_export(earlier)
        last = words[-1]
        holds_the_command = PORT in last.typed and " " in last.typed and last.typed[0] in "'\""
        if holds_the_command and len(words) > 2 and program_name(words[-3]) in _SHELLS and words[-2].text == "-c":
            self._read(last.start + 1, last.end - 1)
            return
        position = position_of_server(words)
        if position is None or holds_the_command:
            return
        program = words[position]
        is_a_script = program.text.endswith(".sh")
        if not runs_in_container(words[:position]):
            for word in words[:position]:
                if word.assigned_name:
                    span = (word.start, word.end)
                    self.options.append(self._variable(word.typed, span, only_for_server=not is_a_script))
        self._read_flags(program, words[position + 1 :], is_a_script=is_a_script)
        self._end = last.end

    def _read_export(self, words: list[Word]) -> None:
        """Only `=VALUE` is taken out of such a command, since a bare `export` would print every variable."""
        for word in words[1:]:
            if word.assigned_name:
                span = (word.start + len(word.assigned_name), word.end)
                self.options.append(self._variable(word.typed, span, only_for_server=False))

    def _variable(self, typed: str, span: tuple[int, int] | None, *, only_for_server: bool) -> Option:
        """One that the shell may expand must stay: without it, `rm -r $BUILD/*` would be another command."""
        name, _, value = typed.partition("=")
        is_expanded = re.search(rf"(\$\{{?|%){re.escape(name)}\b", self.text)
        may_be_a_folder = re.search(r"[/\\$~]", value) and not name.startswith("LLAMA_ARG_")
        is_the_servers = only_for_server or _SERVER_VARIABLES.fullmatch(name)
        return Option(
            name, value, typed, span, is_plain=bool(is_the_servers and not is_expanded and not may_be_a_folder)
        )

    def _read_flags(self, program: Word, words: list[Word], *, is_a_script: bool) -> None:
        """In a shell script, only llama.cpp's flags are the server's. A program with a command in it is a wrapper."""
        groups = _flags_with_values(words)
        may_be_a_wrapper = not is_known_server(program) and any(len(group) > 2 for group in groups)
        model_follows_a_flag = len(words) > 1 and words[0].text == "serve" and words[1].is_flag
        for flag, *values in groups:
            name, _, value = flag.text.partition("=")
            name = name.replace("_", "-")
            end = values[-1].end if values else flag.end
            value = value or " ".join(word.text for word in values)
            may_hold_the_model = model_follows_a_flag and "/" in value
            is_plain = not (may_be_a_wrapper or may_hold_the_model or (is_a_script and not setting_of(name)))
            self.options.append(Option(name, value, self.text[flag.start : end], (flag.start, end), is_plain))


def _unsetting(variables: list[str]) -> str:
    """What goes before a command, so that it does not inherit these."""
    if sys.platform == "win32":
        return "".join(f'set "{name}=" & ' for name in variables)
    return f"unset {' '.join(variables)}; " if variables else ""


def _flags_with_values(words: list[Word]) -> list[list[Word]]:
    """A flag takes the words up to the next one, unless a later word is a variable, which may hold more flags."""
    groups: list[list[Word]] = []
    is_open = False
    for word in words:
        if word.is_flag:
            groups.append([word])
            is_open = "=" not in word.text
        elif is_open and not (len(groups[-1]) > 1 and word.text.startswith(("$", "%"))):
            groups[-1].append(word)
        else:
            is_open = False
    return groups
