"""Command-line options, derived from the settings schema."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli import completion
from tokenglass.cli.output import say
from tokenglass.configs import SPECS, InputError, Settings, loader
from tokenglass.configs.flags import parse_side
from tokenglass.configs.schema import named
from tokenglass.configs.spec import Spec

CommandFunction = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TraceName = Annotated[str | None, typer.Argument(help="A trace's path or part of its name. Default: the newest.")]
NoText = Annotated[
    bool, typer.Option("--no-text", "--redact", help="Give a report with figures and names only: no text, no paths.")
]
Original = Annotated[
    str | None, typer.Option(metavar="REPO|FOLDER", help="The checkpoint that the GGUF was converted from.")
]
Continue = Annotated[bool, typer.Option("--continue", help="Continue the latest conversation.")]
Resume = Annotated[str | None, typer.Option(metavar="ID", help="Continue this conversation.")]

# Sets of settings. A capitalised name is a whole group of the schema.
ENDPOINT = ("url", "api_key_env", "timeout")
# These act only where requests are served.
REQUESTS = ("draft", "reuse_context", "checkpoints", "model_draft", "resume_limit_mb")
LOCAL = ("model", "model_defaults", "Runtime", "Offload")
# These can change a model's logits for given tokens.
LOGIT_SETTINGS = [name for name in named(*LOCAL) if name not in REQUESTS]
EVERYTHING = ("Model", "Runtime", "Offload", "Sampling", "Prompt", "Recording")

_PRESET_HELP = "A preset: precise, balanced, creative or your own. Repeatable."
_CONFIG_HELP = "A settings file: TOML, or JSON. Repeatable."
_CHOICES_IN_HELP = 4


@dataclass
class Flags:
    """The settings as typed, for a command that reads them its own way."""

    values: dict[str, Any]
    presets: list[str]
    configs: list[Path]

    @functools.cached_property
    def _layers(self) -> list[loader.Layer]:
        """What the presets and --config set. They are read once, as a pipe can be."""
        return loader.layers(self.presets, self.configs)

    @property
    def from_files(self) -> dict[str, Any]:
        """The values of the presets and --config, where a later file wins."""
        return {name: value for _, values in self._layers for name, value in values.items()}

    def load(self) -> Settings:
        """The settings from every source: defaults, the user's file, presets, --config and flags."""
        return loader.load(self.values, self._layers)

    def given(self) -> dict[str, Any]:
        """Only what this command line sets, without the defaults and the user's file."""
        return self.from_files | self.values

    def note_unused(self, *keys: str, but: Sequence[str] = (), server: bool = False) -> None:
        """Say which given settings the command has no use for, so that none is ignored in silence.

        It uses the settings and groups in `keys`, less those in `but`. `server` says whether it talks to one.
        """
        given = self.given()
        used = set(named(*keys)) - set(named(*but))
        if server:
            used.discard("model_defaults")
        else:
            used.difference_update(ENDPOINT)
        if given.get("trace") is False:
            used.discard("trace_limit_mb")
        unused = [name for name in given if name not in used]
        if unused:
            say(f"note: These settings have no effect here: {', '.join(unused)}.")


def side_changes(text: str, allowed: Sequence[str]) -> dict[str, Any]:
    """The settings in the --a or --b of a comparison. One that cannot change the result is refused."""
    changes = parse_side(text)
    idle = [name for name in changes if name not in allowed]
    if idle:
        raise InputError(f"both sides are fed the same tokens, so {', '.join(idle)} can make no difference")
    return changes


def conversation_to_resume(last: bool, resume: str | None) -> str | None:
    """The conversation that --continue or --resume names, if either was given."""
    if last or resume is not None:
        return resume or "last"
    return None


def with_settings(*wanted: str, skip: tuple[str, ...] = ()) -> Callable[[CommandFunction], CommandFunction]:
    """Give a command a flag for each setting in these groups or with these names, plus --preset and --config.

    The command takes them as `settings: Settings`, or unchecked as `flags: Flags` if it must say which it uses.
    """
    specs = [SPECS[name] for name in named(*wanted) if name not in skip]

    def decorate(command: CommandFunction) -> CommandFunction:
        takes_flags = "flags" in inspect.signature(command).parameters

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            flags = _pop_flags(arguments, specs)
            if takes_flags:
                command(**arguments, flags=flags)
            else:
                settings = flags.load()
                flags.note_unused(*wanted, server=bool(settings.url))
                command(**arguments, settings=settings)

        # Typer makes the flags from the wrapper's signature, unless __wrapped__ leads it to the command's.
        parameters = _parameters(command, specs)
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del wrapper.__wrapped__
        return wrapper

    return decorate


def _pop_flags(arguments: dict[str, Any], specs: list[Spec]) -> Flags:
    """Take the settings, presets and config files out of a command's parsed arguments."""
    values = {}
    for spec in specs:
        value = arguments.pop(spec.name)
        if value not in (None, []):
            values[spec.name] = value
    return Flags(values, presets=arguments.pop("preset") or [], configs=arguments.pop("config") or [])


def _parameters(command: CommandFunction, specs: list[Spec]) -> list[Parameter]:
    """The command's own parameters, then one for each setting, then --preset and --config."""
    parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name not in ("settings", "flags")
    ]
    parameters += [_setting_parameter(spec) for spec in specs]
    preset = typer.Option(None, help=_PRESET_HELP, metavar="NAME", autocompletion=completion.presets)
    parameters.append(_optional("preset", list[str], preset))
    parameters.append(_optional("config", list[Path], typer.Option(None, help=_CONFIG_HELP, metavar="FILE")))
    return parameters


def _optional(name: str, annotation: Any, option: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=annotation | None)


def _setting_parameter(spec: Spec) -> Parameter:
    """A setting as a flag. Its value stays text, for the schema to check as it checks a file's."""
    flags = spec.flags
    annotation: Any = list[str] if spec.repeatable else str
    if spec.type is bool:
        annotation = bool
        flags = (f"{flags[0]}/--no-{flags[0].removeprefix('--')}", *flags[1:])
    option = typer.Option(
        None,
        *flags,
        help=_help(spec),
        metavar=_metavar(spec),
        rich_help_panel=spec.group,
        show_default=False,
        autocompletion=completion.for_setting(spec),
    )
    return _optional(spec.name, annotation, option)


def _metavar(spec: Spec) -> str | None:
    if spec.choices:
        shown = "|".join(spec.choices[:_CHOICES_IN_HELP])
        return f"{shown}|…" if len(spec.choices) > _CHOICES_IN_HELP else shown
    if spec.type is bool:
        return None
    return "N" if spec.bounds else "TEXT"


def _help(spec: Spec) -> str:
    if spec.default in (None, ()) or spec.default is False:
        return spec.help
    default = "true" if spec.default is True else spec.default
    return f"{spec.help} Default: {default}."
