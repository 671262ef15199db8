"""The application: one session, one main screen."""

import asyncio
import gc
import signal
from contextlib import suppress
from functools import partial

from textual.app import App
from textual.command import Provider

from tokenglass.tui.actions.settings import begin
from tokenglass.tui.routing import Routed
from tokenglass.tui.session import Session
from tokenglass.tui.theme import INKS


def _palette() -> type[Provider]:
    from tokenglass.tui.palette import Commands

    return Commands


class Tokenglass(App[None]):
    """Whoever runs it closes the session afterwards."""

    TITLE = "Tokenglass"
    CSS_PATH = "tokenglass.tcss"
    COMMANDS = {_palette}

    def __init__(self, session: Session, starter: bool = False) -> None:
        super().__init__()
        self.session, self._starter = session, starter
        self.animation_level = "none"
        for ink in INKS.values():
            self.register_theme(ink.theme)
        self.theme = INKS[session.settings.theme].theme.name

    def get_default_screen(self) -> Routed:
        self.chat = Routed(self.session)
        return self.chat

    def on_ready(self) -> None:
        """The first frame is on the screen: now start the slow things."""
        if not gc.isenabled():  # start-up made nothing to collect, and later collections need not walk what it made
            gc.freeze()
            gc.enable()
        for name in ("SIGTERM", "SIGHUP", "SIGINT"):
            with suppress(AttributeError, NotImplementedError):  # Windows
                number = getattr(signal, name)
                asyncio.get_running_loop().add_signal_handler(number, partial(self.exit, return_code=128 + number))
        self.chat.attempt(partial(begin, self.chat, self._starter))
        self.chat.attempt(self._recall)

    async def _recall(self) -> None:
        self.chat.composer.sent[:0] = await self.session.archive.attempt(lambda store: store.typed()) or []

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "command_palette" or self.screen is self.chat
