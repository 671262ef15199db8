"""Starting, finding, naming and exporting conversations."""

import os
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.tui.paths import typed_path
from tokenglass.tui.screens.chat import ChatScreen


async def clear(chat: ChatScreen, _: str) -> None:
    await _open(chat, Conversation())


async def browse(chat: ChatScreen, query: str) -> None:
    """Let the user pick a saved conversation, and open it at the message that the search matched."""
    from tokenglass.tui.screens.conversations import ConversationPicker

    session = chat.session
    session.require_idle()
    chosen = await chat.app.push_screen_wait(ConversationPicker(session, query))
    if not chosen:
        return
    if chosen.id != session.conversation.id:
        conversation = await session.store.call(lambda store: store.load(chosen.id))
        await _open(chat, conversation)
    matched_entry = session.conversation.entries.get(chosen.message or "")
    if matched_entry:
        session.conversation.show_branch_with(matched_entry.id)
        chat.transcript.select(matched_entry)


async def _open(chat: ChatScreen, conversation: Conversation) -> None:
    chat.session.require_idle()
    chat.abandon_edit()
    await chat.session.open(conversation)


async def rename(chat: ChatScreen, title: str) -> None:
    conversation = chat.session.conversation
    conversation.title = title
    await chat.session.store.attempt(lambda store: store.rename(conversation.id, title))


def export(chat: ChatScreen, file_name: str) -> None:
    """Write the conversation to a file. One that the user names must be new; the default one is overwritten."""
    conversation = chat.session.conversation
    chat.target_message()  # refuses an empty conversation
    if file_name:
        path = typed_path(file_name)
        if os.path.exists(path):
            raise InputError(f"there is already a file {path}; choose another name")
    else:
        path = Path(f"conversation-{conversation.id}.md")
    conversation.export(path)
    chat.session.add_note(f"Exported to {path}.")
