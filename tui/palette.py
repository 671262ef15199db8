"""The commands in Textual's command palette."""

from functools import partial

from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content

from tokenglass.tui import commands
from tokenglass.tui.routing import Routed


class Commands(Provider):
    def _run(self, command: commands.Command) -> None:
        chat = self.screen
        assert isinstance(chat, Routed)
        if command.needs_argument:
            chat.write(f"/{command.name} ")
        else:
            chat.action_command(command.name)

    def _label(self, command: commands.Command) -> Content:
        key = f"  {commands.key_label(command.key)}" if command.key else ""
        return Content.assemble((f"/{command.name:<12}", "$primary"), (command.help, "not bold"), (key, "$text-muted"))

    async def discover(self) -> Hits:
        for command in commands.TABLE:
            yield DiscoveryHit(self._label(command), partial(self._run, command), command.name)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query.lstrip("/") or "/")
        for command in commands.TABLE:
            if score := 2 * matcher.match(f"/{command.name}") or float(query.lower() in command.help.lower()):
                yield Hit(score, self._label(command), partial(self._run, command), command.name)
