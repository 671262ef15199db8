"""A group whose first command runs when none is named."""

from typing import Any

from typer.core import TyperGroup


class DefaultingGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own_flags = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        starts_with_other_flag = bool(args) and args[0].startswith("-") and args[0] not in own_flags
        is_bare = not args and not ctx.resilient_parsing  # a shell that completes here wants the commands
        if starts_with_other_flag or is_bare:
            args = [next(iter(self.commands)), *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        completions = super().shell_complete(ctx, incomplete)
        if incomplete.startswith("-"):
            name, command = next(iter(self.commands.items()))
            default_context = command.make_context(name, [], parent=ctx, resilient_parsing=True)
            completions += command.shell_complete(default_context, incomplete)
        return completions
