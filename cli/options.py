"""Command-line options, derived from the settings schema."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.output import say
from tokenglass.configs import SPECS, Settings, loader
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import Spec, named

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TraceName = Annotated[str | None, typer.Argument(help="A trace's path or part of its name. Default: the newest.")]
NoText = Annotated[
    bool, typer.Option("--no-text", "--redact", help="Give a report with figures and names only: no text, no paths.")
]
Original = Annotated[
    str | None, typer.Option(metavar="REPO|FOLDER", help="The checkpoint that the GGUF was converted from.")
]
ENDPOINT = ("url", "api_key_env", "timeout")
# These act only where requests are served.
REQUESTS = ("draft", "reuse_context", "checkpoints", "model_draft", "resume_limit_mb")
LOCAL = ("model", "model_defaults", "Runtime", "Offload")
EVERYTHING = ("Model", "Runtime", "Offload", "Sampling", "Prompt", "Recording")
_PRESET = "A preset: precise, balanced, creative or your own. Repeatable."
_CONFIG = "A TOML settings file, or ax-llm's JSON. Repeatable."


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
        return {name: value for _, values in self._layers for name, value in values.items()}

    def load(self) -> Settings:
        settings = loader.load()
        for origin, values in (*self._layers, (Origin.FLAG, self.values)):
            settings = settings.taking(values, origin)
        return settings

    def given(self) -> dict[str, Any]:
        """Only what this command line sets, without the defaults and the user's file."""
        return self.from_files | self.values

    def uses(self, *keys: str, but: Sequence[str] = (), url: object = None) -> None:
        """Name what was given beyond these settings and groups, so that none is ignored in silence."""
        used = {*named(*keys)} - {*named(*but, *(("model_defaults",) if url else ENDPOINT))}
        used -= {"trace_limit_mb"} if (given := self.given()).get("trace") is False else set()
        if unused := [name for name in given if name not in used]:
            say(f"note: These settings have no effect here: {', '.join(unused)}.")


def _option(spec: Spec) -> tuple[Any, Any]:
    flags, kind, metavar = spec.flags, str, "|".join(spec.choices[:4]) + "|…" * (len(spec.choices) > 4)
    annotation: Any = {bool: bool, tuple[str, ...]: list[str]}.get(spec.type, kind)
    if spec.type is bool:
        flags = (f"{flags[0]}/--no-{flags[0][2:]}", *flags[1:])
    else:
        metavar = metavar or ("N" if spec.bounds else "TEXT")
    default = "" if spec.default in (None, ()) or spec.default is False else f" Default: {str(spec.default).lower()}."
    text = spec.help + (f" Default: {spec.default}." if spec.name == "api_key_env" else default)
    option = typer.Option(None, *flags, help=text, metavar=metavar or None, rich_help_panel=spec.group)
    option.show_default = False
    return annotation | None, option


def with_settings(*wanted: str, skip: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each setting in these groups or with these names, plus --preset and --config.

    The command takes them as `settings: Settings`, or unchecked as `flags: Flags` if it must say which it `uses`.
    """

    def decorate(command: Command) -> Command:
        specs = [SPECS[name] for name in named(*wanted) if name not in skip]
        added = {spec.name: _option(spec) for spec in specs}
        added["preset"] = list[str] | None, typer.Option(None, help=_PRESET)
        added["config"] = list[Path] | None, typer.Option(None, help=_CONFIG)
        own = inspect.signature(command).parameters

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {spec.name: value for spec in specs if (value := arguments.pop(spec.name)) not in (None, [])}
            flags = Flags(given, arguments.pop("preset") or [], arguments.pop("config") or [])
            if "flags" in own:
                return command(**arguments, flags=flags)
            flags.uses(*wanted, url=(settings := flags.load()).url)
            command(**arguments, settings=settings)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [p.replace(kind=keyword) for p in own.values() if p.name not in ("settings", "flags")]
        parameters += [inspect.Parameter(n, keyword, default=o, annotation=a) for n, (a, o) in added.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del wrapper.__wrapped__
        return wrapper

    return decorate
