"""Changing what is shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenglass.tui.screens.chat import Chat


def panels(chat: Chat, _: str) -> None:
    chat.wants_panels = not chat.panels.display


def diagnostics(chat: Chat, _: str) -> None:
    chat.diagnostics.cycle()


def raw(chat: Chat, _: str) -> None:
    chat.transcript.raw = not chat.transcript.raw


def fold(chat: Chat, _: str) -> None:
    """The selected message, or else the last turn."""
    selected = chat.transcript.selected
    chat.transcript.unfolded ^= {
        entry.id for entry in ([selected] if selected else chat.session.conversation.path[-2:])
    }


async def theme(chat: Chat, _: str) -> None:
    settings = chat.session.settings
    await chat.session.configure(settings.changed(theme="light" if settings.theme == "dark" else "dark"))


def show_help(chat: Chat, _: str) -> None:
    from tokenglass.tui.screens.help import Help

    chat.app.push_screen(Help(chat.session))


def leave(chat: Chat, _: str) -> None:
    chat.app.exit()
