"""Putting images into a message."""

import asyncio
import os

from tokenglass.engine import Backend, InputError, Listener, read_image
from tokenglass.engine.worker.handles import jobs
from tokenglass.tui.next_request import next_request
from tokenglass.tui.paths import complete_path, has_image_suffix, split_paths
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.session import Session


async def attach_named(chat: ChatScreen, argument: str) -> None:
    """Attach the images after /image. The command goes back into the input, where it stays if one cannot be read."""
    command = f"/image {argument}"
    chat.focus_input(command)
    await attach(chat, command, split_paths(argument))


async def attach(chat: ChatScreen, typed: str, paths: list[str]) -> None:
    """Read the images at `paths`. The text `typed` stays in the input until then, and their labels take its place."""
    session = chat.session
    for path in map(os.path.expanduser, paths):
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a terminal would never end
            raise InputError(f"{path} is not a file")
    images = await asyncio.to_thread(lambda: [read_image(path) for path in paths])
    labels = chat.composer.text_for(images)
    chat.composer.replace_last(typed, labels)
    for image in images:
        if image.notice:
            session.add_note(image.notice)
    if session.runner.engine and not session.runner.busy:
        await _prepare_projector(chat)


async def _prepare_projector(chat: ChatScreen) -> None:
    """Preview the next request, so that the projector is fetched now and a refusal comes before the user sends."""
    session = chat.session
    request = next_request(session, chat.composer)

    def preview(engine: Backend, listener: Listener) -> None:
        engine.call(jobs.preview, request, listener=listener)

    await session.runner.run(session.settings, preview, session.note_notices)


def suggest_images(typed: str, _: Session) -> list[tuple[str, str]]:
    return [(path, "") for path in complete_path(typed) if has_image_suffix(path) or path.endswith("/")]
