"""Command-line options, derived from the settings schema."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.configs.schema import SPECS, Settings, Spec

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LOCAL = ("model", "Runtime", "Offload")
EVERYTHING = ("Model", "Runtime", "Offload", "Sampling", "Prompt", "Recording")


@dataclass
class Flags:
    """The settings as typed, for a command that reads them its own way."""

    values: dict[str, Any]
    preset: str | None
    config: Path | None

    def load(self) -> Settings:
        from tokenglass.configs import loader

        return loader.load(self.values, preset=self.preset, config=self.config)

    def given(self) -> dict[str, Any]:
        """Only what this command line sets, without the defaults and the user's file."""
        from tokenglass.configs import loader

        files = [self.preset and loader.preset_file(self.preset), self.config]
        return {name: value for file in files if file for name, value in loader.read(file).items()} | self.values


def _option(spec: Spec) -> tuple[Any, Any]:
    flags, kind, metavar = spec.flags, str, "|".join(spec.choices[:4]) + "|…" * (len(spec.choices) > 4)
    annotation: Any = {bool: bool, tuple[str, ...]: list[str]}.get(spec.type, kind)
    if spec.type is bool:
        flags = (f"{flags[0]}/--no-{flags[0][2:]}",)
    else:
        metavar = metavar or ("N" if spec.bounds else "TEXT")
    default = "" if spec.default in (None, ()) or spec.default is False else f" Default: {str(spec.default).lower()}."
    text = spec.help + (f" Default: {spec.default}." if spec.name == "api_key_env" else default)
    option = typer.Option(None, *flags, help=text, metavar=metavar or None, rich_help_panel=spec.group)
    option.show_default = False
    return annotation | None, option


def with_settings(*wanted: str, skip: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each setting in these groups or with these names, plus --preset and --config.

    The command takes them as `settings: Settings`, or unchecked as `flags: Flags`.
    """

    def decorate(command: Command) -> Command:
        specs = [spec for spec in SPECS.values() if {spec.name, spec.group} & {*wanted} and spec.name not in skip]
        added = {spec.name: _option(spec) for spec in specs}
        added["preset"] = str | None, typer.Option(None, help="A preset: precise, balanced, creative or your own.")
        added["config"] = Path | None, typer.Option(None, help="A TOML settings file, or ax-llm's JSON.")
        own = inspect.signature(command).parameters

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {spec.name: value for spec in specs if (value := arguments.pop(spec.name)) not in (None, [])}
            flags = Flags(given, arguments.pop("preset"), arguments.pop("config"))
            command(**arguments, **({"flags": flags} if "flags" in own else {"settings": flags.load()}))

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [p.replace(kind=keyword) for p in own.values() if p.name not in ("settings", "flags")]
        parameters += [inspect.Parameter(n, keyword, default=o, annotation=a) for n, (a, o) in added.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del wrapper.__wrapped__
        return wrapper

    return decorate
