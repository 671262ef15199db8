"""Changing what is shown."""

from tokenglass.tui.screens.chat import ChatScreen


def toggle_panels(chat: ChatScreen, _: str) -> None:
    chat.wants_panels = not chat.panels.display


def cycle_diagnostics(chat: ChatScreen, _: str) -> None:
    chat.diagnostics.cycle()


def toggle_raw(chat: ChatScreen, _: str) -> None:
    chat.transcript.raw = not chat.transcript.raw


def toggle_fold(chat: ChatScreen, _: str) -> None:
    """Fold or unfold the selected message, or else both messages of the last turn."""
    selected = chat.transcript.selected
    entries = [selected] if selected else chat.session.conversation.path[-2:]
    chat.transcript.unfolded_ids ^= {entry.id for entry in entries}


async def switch_theme(chat: ChatScreen, name: str) -> None:
    """Use the named theme, or else the other one."""
    settings = chat.session.settings
    other_theme = "light" if settings.theme == "dark" else "dark"
    await chat.session.configure(settings.changed(theme=name or other_theme))


def quit_chat(chat: ChatScreen, _: str) -> None:
    chat.app.exit()
