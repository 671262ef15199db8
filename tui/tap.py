"""The application of `tokenglass tap`."""

import asyncio
import signal
from contextlib import suppress
from queue import Queue

from textual.app import App

from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings, connect
from tokenglass.tui.screens.exchanges import Exchanges
from tokenglass.tui.session import Session
from tokenglass.tui.theme import INKS


class TapApp(App[None]):
    CSS_PATH = "tokenglass.tcss"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, session: Session, tap: Tap, finished: Queue[ExchangeSummary]) -> None:
        super().__init__()
        self._list, self.animation_level = Exchanges(session, tap, finished), "none"
        self.register_theme(theme := INKS[session.settings.theme].theme)
        self.theme = theme.name

    def on_mount(self) -> None:
        for name in ("SIGTERM", "SIGHUP", "SIGINT"):
            with suppress(AttributeError, NotImplementedError):  # Windows
                asyncio.get_running_loop().add_signal_handler(getattr(signal, name), self.exit)
        self.push_screen(self._list, lambda _: self.exit())


def watch(tap: Tap, settings: Settings, finished: Queue[ExchangeSummary]) -> None:
    session = Session(settings, connect)
    try:
        TapApp(session, tap, finished).run()
    finally:
        session.close()
