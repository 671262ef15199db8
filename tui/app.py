"""The chat application: one session, and one main screen."""

import gc
from functools import partial

from textual.app import App
from textual.command import Provider

from tokenglass.tui.actions.models import load_first_model
from tokenglass.tui.routing import ChatWithCommands
from tokenglass.tui.session import Session
from tokenglass.tui.signals import handle_termination
from tokenglass.tui.theme import SCHEMES


def _import_palette() -> type[Provider]:
    from tokenglass.tui.palette import SlashCommandProvider

    return SlashCommandProvider


class Tokenglass(App[None]):
    """The chat. Whoever runs it closes the session afterwards."""

    TITLE = "Tokenglass"
    CSS_PATH = "tokenglass.tcss"
    COMMANDS = {_import_palette}

    def __init__(self, session: Session, starter: bool = False) -> None:
        """With `starter`, a chat that knows of no model loads the starter model instead of opening the picker."""
        super().__init__()
        self.session = session
        self._use_starter = starter
        self.animation_level = "none"
        for scheme in SCHEMES.values():
            self.register_theme(scheme.theme)
        self.theme = SCHEMES[session.settings.theme].theme.name

    def get_default_screen(self) -> ChatWithCommands:
        self.chat = ChatWithCommands(self.session)
        return self.chat

    def on_ready(self) -> None:
        """Start the slow things, now that the first frame is on the screen."""
        if not gc.isenabled():  # start-up made nothing to collect, and later collections need not walk what it made
            gc.freeze()
            gc.enable()
        handle_termination(self._exit_on_signal)
        self.chat.attempt(partial(load_first_model, self.chat, use_starter=self._use_starter))
        self.chat.attempt(self._load_input_history)

    def _exit_on_signal(self, number: int) -> None:
        self.exit(return_code=128 + number)  # as a shell reports a death by signal

    async def _load_input_history(self) -> None:
        """Put the messages of earlier chats before whatever has been sent in this one."""
        earlier = await self.session.store.attempt(lambda store: store.recent_user_messages()) or []
        composer = self.chat.composer
        composer.sent_texts = earlier + composer.sent_texts

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Allow the command palette only over the chat, which its commands act on."""
        return action != "command_palette" or self.screen is self.chat
