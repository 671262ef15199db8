"""Writing, redoing and copying messages."""

import os
from collections.abc import Awaitable
from pathlib import Path

from textual.app import SuspendNotSupported

from tokenglass.configs import InputError, read_text, shell
from tokenglass.engine.conversations import reply_start
from tokenglass.engine.text.message import PROMPT_LIMIT
from tokenglass.engine.text.parser import split
from tokenglass.tui.actions import tools
from tokenglass.tui.formatting import counted
from tokenglass.tui.next_request import as_result_if_awaited, awaited_calls
from tokenglass.tui.screens.chat import ChatScreen


def submit(chat: ChatScreen, text: str, *, answer_tool_call: bool = True) -> Awaitable[None]:
    """Send a message. While tool calls are open, it is the result of the first, unless `answer_tool_call` is off.

    The input is cleared before this returns, and the sending is left to be awaited. A message that is then refused
    goes back into the input.
    """
    session = chat.session
    composer = chat.composer
    editing = composer.editing
    composer.require_whole_labels()
    call = session.call_awaiting_yes
    if session.toolbox and call and answer_tool_call and not editing:
        if composer.user_message(text).images:
            raise InputError("the answer to a call is text: /say sends an image to the model")
        if tools.is_reason(text):  # a yes is not kept in the history, where ↑ and Enter would give it unawares
            composer.accept()
        composer.put("")
        chat.transcript.follow()
        return tools.decide(session, session.toolbox, call, text)
    typed = composer.text if answer_tool_call else text
    calls = awaited_calls(session, composer) if answer_tool_call else []
    message = as_result_if_awaited(composer.user_message(text), calls)
    session.require_idle()
    composer.accept()
    chat.focus_input()
    chat.transcript.follow()

    async def send() -> None:
        parent = editing.parent if editing else session.conversation.head
        if len(calls) > 1:  # the model replies once every call has its result
            session.add_message(parent, message)
            accepted = True
        else:  # another reply may have begun since the check above
            accepted = not session.live_reply and await session.reply(parent, None, message, composer.attachments)
        if accepted:
            await tools.go_on(session)
        elif not composer.text:
            chat.focus_input(typed, editing)

    return send()


def say(chat: ChatScreen, text: str) -> Awaitable[None]:
    return submit(chat, text, answer_tool_call=False)


async def write_new_version(chat: ChatScreen, parent: str | None, start: reply_start.Start | None = None) -> None:
    """Have the model write another reply to `parent`, from nothing or from `start`."""
    chat.session.require_idle()
    chat.transcript.follow()
    if await chat.session.reply(parent, start):
        await tools.go_on(chat.session)


async def regenerate(chat: ChatScreen, _: str) -> None:
    entry = chat.target_message()
    # A saved conversation may end with a message that got no reply.
    is_unanswered = entry.role != "assistant" and entry.id == chat.session.conversation.head
    parent = entry.id if is_unanswered else chat.target_message("assistant").parent
    await write_new_version(chat, parent)


async def continue_reply(chat: ChatScreen, _: str) -> None:
    session = chat.session
    entry = chat.target_message("assistant")
    session.require_idle()
    tokens = await session.store.attempt(lambda store: store.tokens(entry)) or []
    start = reply_start.start_at_end(entry, tokens, session.runner.loaded)
    await write_new_version(chat, entry.parent, start)


def edit(chat: ChatScreen, _: str) -> None:
    """Put the user's message, or the selected result of a tool, back into the input."""
    result_is_selected = chat.transcript.selected and chat.target_message().role == "tool"
    entry = chat.target_message("tool" if result_is_selected else "user")
    text = chat.composer.text_for(entry.parts)
    for file in entry.files:  # as labels again, or a long one would fold the question away too
        text = text.replace(file.text, chat.composer.fold(file.text, file.name), 1)
    chat.composer.attachments += entry.files
    chat.focus_input(text, editing=entry)


def previous_version(chat: ChatScreen, _: str) -> None:
    _switch_version(chat, step=-1)


def next_version(chat: ChatScreen, _: str) -> None:
    _switch_version(chat, step=1)


def _switch_version(chat: ChatScreen, step: int) -> None:
    """Show another version of the selected message, or else of the last message that has several."""
    session = chat.session
    conversation = session.conversation
    session.require_idle()
    selected = chat.transcript.selected
    candidates = [selected] if selected else reversed(conversation.path)
    with_versions = (entry for entry in candidates if len(conversation.siblings(entry)) > 1)
    target = next(with_versions, None)
    if not target:
        raise InputError("there is no other version; regenerating or editing makes one")
    other_version = conversation.switch(target, step)
    session.save()
    if selected:
        chat.transcript.select(other_version)


def copy(chat: ChatScreen, _: str) -> None:
    """Copy a message. Of a reply, only the answer is copied, unless it has none or the raw text is on show."""
    entry = chat.target_message()
    text = entry.content
    if entry.role == "assistant" and not chat.transcript.raw:
        text = split(entry.parts).answer or entry.content
    _copy_to_clipboard(chat, text)


async def copy_code(chat: ChatScreen, number: str) -> None:
    """Copy the reply's code block of this number, or its only one, or else one that the user picks."""
    from tokenglass.tui.markdown import code_blocks
    from tokenglass.tui.screens.code_picker import CodePicker

    reply = chat.target_message("assistant")
    blocks = code_blocks(split(reply.parts).answer)
    by_number = {str(position): block for position, block in enumerate(blocks, start=1)}
    if not blocks or (number and number not in by_number):
        raise InputError(f"the reply has {counted(len(blocks), 'code block')}")
    if number:
        _copy_to_clipboard(chat, by_number[number])
    elif len(blocks) == 1:
        _copy_to_clipboard(chat, blocks[0])
    else:
        code = await chat.app.push_screen_wait(CodePicker(chat.session, blocks))
        if code is not None:
            _copy_to_clipboard(chat, code)


def _copy_to_clipboard(chat: ChatScreen, text: str) -> None:
    chat.app.copy_to_clipboard(text)
    chat.toast(f"Copied {counted(len(text), 'character')}.")


def open_editor(chat: ChatScreen, _: str) -> None:
    """Hand the terminal to the user's editor, and put what they write there into the input."""
    import tempfile

    chat.session.require_idle()
    default_editor = "notepad" if os.name == "nt" else "vi"
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or default_editor
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "message.md")
            path.write_text(chat.composer.expanded_text, encoding="utf-8")
            failure = _run_editor(chat, editor, path)
            if failure:
                raise InputError(f"cannot edit with {editor}: {failure}")
            text = read_text(path, PROMPT_LIMIT).rstrip("\n")
            chat.focus_input(text, chat.composer.editing)
    except (OSError, ValueError, SuspendNotSupported) as error:
        raise InputError(f"cannot edit with {editor}: {error}") from None


def _run_editor(chat: ChatScreen, editor: str, path: Path) -> str | None:
    """Run the editor on a file while the app is suspended. Returns why it failed, if it did."""
    import subprocess

    command = [*shell.split(editor), str(path)]
    with chat.app.suspend():  # Textual takes the terminal back only if nothing is raised in here
        try:
            subprocess.run(command, check=True)
        except OSError as error:
            return error.strerror
        except subprocess.CalledProcessError:
            return "it reported a failure"
    return None
