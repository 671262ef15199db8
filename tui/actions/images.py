"""Putting images into a message."""

import asyncio
import os
from collections.abc import Iterator

from tokenglass.engine import InputError, read_image
from tokenglass.engine.text.images import SUFFIXES
from tokenglass.engine.worker.handles import jobs
from tokenglass.tui.paths import files, split
from tokenglass.tui.room import next_request
from tokenglass.tui.screens.chat import Chat
from tokenglass.tui.session import Session


async def attach(chat: Chat, typed: str, paths: list[str]) -> None:
    """`typed` stays in the input until the images are read, and then their labels take its place."""
    session, composer = chat.session, chat.composer
    for path in map(os.path.expanduser, paths):
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a terminal would never end
            raise InputError(f"{path} is not a file")
    images = await asyncio.to_thread(lambda: [*map(read_image, paths)])
    composer.swap(typed, composer.spelt(images))
    for notice in filter(None, (image.notice for image in images)):
        session.say(notice)
    if session.runner.engine and not session.runner.jobs:  # the projector is fetched now, and a refusal comes early
        request = next_request(session, composer)
        await session.runner.run(
            session.settings, lambda engine, heard: engine.call(jobs.preview, request, listener=heard), session.hear
        )


async def command(chat: Chat, text: str) -> None:
    chat.write(typed := f"/image {text}")
    await attach(chat, typed, split(text))


def candidates(typed: str, session: Session) -> Iterator[tuple[str, str]]:
    return (each for each in files(typed, session) if each[0].lower().endswith((*SUFFIXES, "/")))
