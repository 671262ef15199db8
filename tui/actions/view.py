"""Changing what is shown."""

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
    chat.transcript.unfolded ^= {selected.id} if selected else {e.id for e in chat.session.conversation.path[-2:]}


async def theme(chat: Chat, name: str) -> None:
    settings = chat.session.settings
    await chat.session.configure(settings.changed(theme=name or ("light" if settings.theme == "dark" else "dark")))


def leave(chat: Chat, _: str) -> None:
    chat.app.exit()
