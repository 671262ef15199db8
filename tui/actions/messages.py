"""Writing, redoing and copying messages."""

import os
from collections.abc import Awaitable
from pathlib import Path

from textual.app import SuspendNotSupported

from tokenglass.configs import InputError, read_text
from tokenglass.engine.conversations import resuming
from tokenglass.engine.request import PROMPT_LIMIT
from tokenglass.engine.text.attachments import named_block
from tokenglass.engine.text.parser import split
from tokenglass.tui.lines import counted
from tokenglass.tui.paths import files as files
from tokenglass.tui.room import answering, awaited
from tokenglass.tui.screens.chat import Chat


def submit(chat: Chat, text: str, plain: bool = False) -> Awaitable[None]:
    """The input is cleared at once. A message that is then refused goes back into it.

    While tool calls are open, the text is the result of the first, unless it is `plain`.
    """
    session, editing = chat.session, chat.composer.editing
    chat.composer.require_whole_labels()
    calls = [] if plain else awaited(session, chat.composer)
    question = answering(calls, chat.composer.asking(text))
    session.require_idle()
    chat.composer.accept()
    chat.write()
    chat.transcript.follow()

    async def send() -> None:
        parent = editing.parent if editing else session.conversation.head
        if calls[1:]:
            session.add(parent, question)
        elif (session.live or not await session.reply(parent, question=question)) and not chat.composer.text:
            chat.write(text, editing)

    return send()


def say(chat: Chat, text: str) -> Awaitable[None]:
    return submit(chat, text, plain=True)


async def redo(chat: Chat, parent: str | None, start: resuming.Start | None = None) -> None:
    chat.session.require_idle()
    chat.transcript.follow()
    await chat.session.reply(parent, start)


async def regenerate(chat: Chat, _: str) -> None:
    last = chat.message()  # a saved conversation may end with a message that got no reply
    unanswered = last.role != "assistant" and last.id == chat.session.conversation.head
    await redo(chat, last.id if unanswered else chat.message("assistant").parent)


async def resume(chat: Chat, _: str) -> None:
    session, entry = chat.session, chat.message("assistant")
    session.require_idle()
    tokens = await session.archive.attempt(lambda store: store.tokens(entry)) or []
    await redo(chat, entry.parent, resuming.continuing(entry, tokens, session.runner.loaded))


def edit(chat: Chat, _: str) -> None:
    entry = chat.message("tool" if chat.transcript.selected and chat.message().role == "tool" else "user")
    chat.write(chat.composer.spelt(entry.parts), entry)


def _switch(chat: Chat, step: int) -> None:
    session, conversation = chat.session, chat.session.conversation
    session.require_idle()
    candidates = [chat.transcript.selected] if chat.transcript.selected else conversation.path[::-1]
    if not (entry := next((each for each in candidates if len(conversation.siblings(each)) > 1), None)):
        raise InputError("there is no other version; regenerating or editing makes one")
    chosen = conversation.switch(entry, step)
    session.save()
    if chat.transcript.selected:
        chat.transcript.select(chosen)


def previous(chat: Chat, _: str) -> None:
    _switch(chat, -1)


def following(chat: Chat, _: str) -> None:
    _switch(chat, 1)


def _copy(chat: Chat, text: str) -> None:
    chat.app.copy_to_clipboard(text)
    chat.tell(f"Copied {counted(len(text), 'character')}.")


def copy(chat: Chat, _: str) -> None:
    entry = chat.message()
    whole = chat.transcript.raw or entry.role != "assistant"
    _copy(chat, entry.content if whole else split(entry.parts).answer or entry.content)


async def copy_code(chat: Chat, number: str) -> None:
    from tokenglass.tui.markdown import code_blocks
    from tokenglass.tui.screens.code_picker import CodePicker

    blocks = code_blocks(split(chat.message("assistant").parts).answer)
    if not blocks or (number and number not in map(str, range(1, len(blocks) + 1))):
        raise InputError(f"the reply has {counted(len(blocks), 'code block')}")
    if number or len(blocks) == 1:
        _copy(chat, blocks[int(number or 1) - 1])
    elif (code := await chat.app.push_screen_wait(CodePicker(chat.session, blocks))) is not None:
        _copy(chat, code)


def typed_path(text: str) -> Path:
    """A terminal quotes a path that is dropped on it."""
    return Path(os.path.expanduser(text[1:-1] if text[0] == text[-1] and text[0] in "'\"" else text))


def attach(chat: Chat, name: str) -> None:
    path = typed_path(name)
    if os.path.exists(path) and not path.is_file():  # reading a pipe or a terminal would hang the screen
        raise InputError(f"{path} is not a file")
    block = named_block(path.name, read_text(path, PROMPT_LIMIT))
    chat.write(chat.composer.fold(block, path.name) + "\n")


def editor(chat: Chat, _: str) -> None:
    import shlex
    import subprocess
    import tempfile

    chat.session.require_idle()
    program = os.environ.get("VISUAL") or os.environ.get("EDITOR") or ("notepad" if os.name == "nt" else "vi")
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "message.md")
            path.write_text(chat.composer.message, encoding="utf-8")
            command, failure = [*shlex.split(program, posix=os.name != "nt"), str(path)], None
            with chat.app.suspend():
                try:  # Textual takes the terminal back only if nothing is raised in here
                    subprocess.run(command, check=True)
                except (OSError, subprocess.CalledProcessError) as error:
                    failure = getattr(error, "strerror", "it reported a failure")
            if failure:
                raise InputError(f"cannot edit with {program}: {failure}")
            chat.write(read_text(path, PROMPT_LIMIT).rstrip("\n"), chat.composer.editing)
    except (OSError, ValueError, SuspendNotSupported) as error:
        raise InputError(f"cannot edit with {program}: {error}") from None
