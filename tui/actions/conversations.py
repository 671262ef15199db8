"""Starting, finding, naming and exporting conversations."""

import os
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.tui.actions.messages import typed_path
from tokenglass.tui.screens.chat import Chat


async def _open(chat: Chat, conversation: Conversation) -> None:
    chat.session.require_idle()
    chat.write("" if chat.composer.editing else None)
    await chat.session.open(conversation)


async def clear(chat: Chat, _: str) -> None:
    await _open(chat, Conversation())


async def browse(chat: Chat, words: str) -> None:
    from tokenglass.tui.screens.conversations import Conversations

    session = chat.session
    session.require_idle()
    chosen = await chat.app.push_screen_wait(Conversations(session, words))
    if chosen and chosen.id != session.conversation.id:
        await _open(chat, await session.archive.call(lambda store: store.load(chosen.id)))
    if chosen and (entry := session.conversation.entries.get(chosen.message or "")):
        session.conversation.reach(entry.id)
        chat.transcript.select(entry)


async def rename(chat: Chat, title: str) -> None:
    conversation = chat.session.conversation
    conversation.title = title
    await chat.session.archive.attempt(lambda store: store.rename(conversation.id, title))


def export(chat: Chat, name: str) -> None:
    conversation = chat.session.conversation
    chat.message()
    path = typed_path(name) if name else Path(f"conversation-{conversation.id}.md")
    if name and os.path.exists(path):
        raise InputError(f"there is already a file {path}; choose another name")
    conversation.export(path)
    chat.session.say(f"Exported to {path}.")
