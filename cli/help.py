"""A command's --help: examples and the common flags first, and the other settings only by name."""

import textwrap
from typing import Any

from tokenglass.cli.repeated_flags import RepeatAwareCommand

_ALL_FLAG = "--help-all"
_COMMON_SETTINGS = (
    "model", "url", "system", "max_tokens", "temperature", "seed", "context", "gpu_layers", "threads", "json_schema",
)  # fmt: skip
_FEW_SETTINGS = 8  # a command with no more describes them all
_WIDEST_FLAGS = 22  # characters; longer ones get a row of their own
_GROUP_WIDTH = 12

_EXAMPLES = {
    "chat": ("tokenglass", "tokenglass -m ggml-org/Qwen3.5-0.8B-GGUF", "tokenglass --url http://localhost:8080"),
    "run": (
        'tokenglass run -m model.gguf "Name a river."',
        'git diff | tokenglass run "Review this."',
        'tokenglass run -f report.pdf -f src "Do these agree?"',
        "tokenglass run --batch prompts.jsonl --json > replies.jsonl",
    ),
    "doctor": ("tokenglass doctor -m model.gguf --quick", "tokenglass doctor --url http://localhost:8080"),
    "bench": ("tokenglass bench -m model.gguf -p 512 -n 128 -t 2,4",),
    "embed": ("tokenglass embed notes/ -o vectors.npy",),
    "diff": ("tokenglass diff A.gguf B.gguf", 'tokenglass diff -m model.gguf --b "-ctk q4_0"'),
    "lens": ('tokenglass lens -m model.gguf --raw "The capital of Peru is"',),
    "inspect": ("tokenglass inspect model.gguf -c 32768",),
    "tune": ("tokenglass tune -m model.gguf --save",),
}


class Command(RepeatAwareCommand):
    _describes_all = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = args[: args.index("--")] if "--" in args else args
        if _ALL_FLAG in flags:
            self._describes_all = True
            args = ["--help"]
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        examples = _EXAMPLES.get(str(self.name))
        if examples:
            formatter.write("\nExamples:\n" + "".join(f"  {example}\n" for example in examples))

        own = [parameter for parameter in self.params if not _group(parameter)]
        grouped = [parameter for parameter in self.params if _group(parameter)]
        if self._describes_all or len(grouped) <= _FEW_SETTINGS:
            _describe(ctx, formatter, "Arguments and options", own)
            for group, parameters in _by_group(grouped).items():
                _describe(ctx, formatter, group, parameters)
            return
        by_name = {parameter.name: parameter for parameter in grouped}
        common = [by_name[name] for name in _COMMON_SETTINGS if name in by_name]
        positional = [parameter for parameter in own if parameter.param_type_name == "argument"]
        models = [parameter for parameter in common if _group(parameter) == "Model"]
        _describe(ctx, formatter, "Arguments and options", list(dict.fromkeys([*positional, *models, *own])))
        _describe(ctx, formatter, "Common settings", [parameter for parameter in common if parameter not in models])
        _name(formatter, [parameter for parameter in grouped if parameter not in common])


def _group(parameter: Any) -> str | None:
    group: str | None = getattr(parameter, "rich_help_panel", None)
    return group


def _by_group(parameters: list[Any]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for parameter in parameters:
        groups.setdefault(parameter.rich_help_panel, []).append(parameter)
    return groups


def _describe(ctx: Any, formatter: Any, title: str, parameters: list[Any]) -> None:
    rows = [_row(ctx, parameter) for parameter in parameters if not parameter.hidden]
    if rows:
        with formatter.section(title):
            formatter.write_dl(rows, col_max=_WIDEST_FLAGS)


def _row(ctx: Any, parameter: Any) -> tuple[str, str]:
    spelling, meaning = parameter.get_help_record(ctx)
    if parameter.param_type_name == "argument":  # without its Python type
        spelling = parameter.metavar or parameter.name.upper()
    return spelling, meaning


def _name(formatter: Any, parameters: list[Any]) -> None:
    """List each group's flags without their help."""
    formatter.write(f"\nMore, which {_ALL_FLAG} describes:\n")
    for group, members in _by_group(parameters).items():
        flags = " ".join(_usual_flag(parameter) for parameter in members)
        lead = f"  {group:<{_GROUP_WIDTH - 1}} "
        rows = textwrap.wrap(
            flags, formatter.width, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
        )
        formatter.write("\n".join(rows) + "\n")


def _usual_flag(parameter: Any) -> str:
    """The first flag that is spelt out."""
    return str(next((flag for flag in parameter.opts if flag.startswith("--")), parameter.opts[0]))
