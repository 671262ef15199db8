"""The slash commands in Textual's command palette."""

from functools import partial

from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content

from tokenglass.tui.commands import COMMANDS, SlashCommand, key_label
from tokenglass.tui.routing import ChatWithCommands

_NAME_MATCH_WEIGHT = 2.0  # on the fuzzy matcher's score
_HELP_MATCH_SCORE = 1.0


class SlashCommandProvider(Provider):
    async def discover(self) -> Hits:
        """List every command, before anything is typed."""
        for command in COMMANDS.values():
            yield DiscoveryHit(_label(command), partial(self._run, command), command.name)

    async def search(self, query: str) -> Hits:
        """Find commands by a fuzzy match of their names, or else by an exact one in their help."""
        matcher = self.matcher(query.lstrip("/") or "/")
        for command in COMMANDS.values():
            score = _NAME_MATCH_WEIGHT * matcher.match(f"/{command.name}")
            if not score and query.lower() in command.help.lower():
                score = _HELP_MATCH_SCORE
            if score:
                yield Hit(score, _label(command), partial(self._run, command), command.name)

    def _run(self, command: SlashCommand) -> None:
        chat = self.screen
        assert isinstance(chat, ChatWithCommands)
        if command.needs_argument:
            chat.focus_input(f"/{command.name} ")
        else:
            chat.action_command(command.name)


def _label(command: SlashCommand) -> Content:
    key = f"  {key_label(command.key)}" if command.key else ""
    return Content.assemble((f"/{command.name:<12}", "$primary"), (command.help, "not bold"), (key, "$text-muted"))
