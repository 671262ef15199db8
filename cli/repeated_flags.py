"""Flags that take one value and are given several. Typer would keep the last, without a word."""

import copy
import json
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand, TyperOption

from tokenglass.cli.output import say
from tokenglass.configs import SPECS, InputError, forms, one_line

Merge = Callable[[list[str]], str]


def _all_tools(values: list[str]) -> str:
    tools: list[Any] = []
    for value in values:
        tools += json.loads(SPECS["tools"].check(value) or "[]")
    return json.dumps(tools)


def _all_variables(values: list[str]) -> str:
    variables: dict[str, Any] = {}
    for value in values:
        variables |= forms.variables(SPECS["chat_template_kwargs"].check(value))
    return json.dumps(variables)


# By parameter name. One value of these already holds several things, so several values add up.
_MERGED: dict[str, Merge] = {
    "rpc": ",".join,
    "device": ",".join,
    "tools": _all_tools,
    "chat_template_kwargs": _all_variables,
    "a": " ".join,
    "b": " ".join,
}
# These carry input, which must not be dropped. Any other flag makes a choice, and a later one overrules an alias's.
_ONLY_ONCE = ("system", "messages", "file", "request", "json_schema", "grammar", "baseline")
_BENCH_LISTS = ("prompt", "generate", "depth", "concurrency", "request_rate")


def _bench_merge(name: str) -> Merge | None:
    """How to join a repeated flag of `bench`. As in llama-bench, it adds to the sweep."""
    from tokenglass.diagnostics.bench.plan import sweeps

    return ",".join if name in _BENCH_LISTS or sweeps(name) else None


class RepeatAwareCommand(TyperCommand):
    """A command that merges the values of a repeated flag, refuses them, or says which one counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self._every_value(ctx, list(args))
        rest = super().parse_args(ctx, args)
        for option, values in given.items():
            if len(set(values)) > 1:
                self._resolve(ctx, option, values)
        return rest

    def _every_value(self, ctx: Any, args: list[str]) -> dict[TyperOption, list[str]]:
        """The values of each flag that takes one, from a parse in which all are repeatable."""
        options = [param for param in self.params if isinstance(param, TyperOption)]
        single = [option for option in options if not option.is_flag and not option.multiple]
        repeatable = copy.copy(self)
        repeatable.params = [copy.copy(param) for param in self.params]
        for original, param in zip(self.params, repeatable.params, strict=True):
            param.multiple = param.multiple or original in single
        parsed, _, _ = repeatable.make_parser(ctx).parse_args(args)
        return {option: list(parsed.get(str(option.name), ())) for option in single}

    def _resolve(self, ctx: Any, option: TyperOption, values: list[str]) -> None:
        """Deal with one flag that was given different values."""
        name = str(option.name)
        flag = " or ".join(option.opts[:2])
        merge = _MERGED.get(name)
        if self.name == "bench":
            merge = _bench_merge(name) or merge
        if merge:
            ctx.params[name] = merge(values)
        elif (self.name, name) == ("diff", "model"):
            raise InputError("give two models to diff as arguments, as in `tokenglass diff A.gguf B.gguf`")
        elif name in _ONLY_ONCE:
            raise InputError(f"{flag} takes one value, and was given {len(values)}")
        else:
            say(f"note: {flag} was given more than once; the last, {one_line(str(ctx.params[name]), 60)}, counts.")
