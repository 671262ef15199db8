import asyncio
from contextlib import asynccontextmanager

import pytest

from support.scripted import Scripted
from tokenglass.engine import Settings
from tokenglass.tui.app import Tokenglass
from tokenglass.tui.session import Session


class User:
    def __init__(self, pilot, engine):
        self.pilot, self.app, self.engine = pilot, pilot.app, engine
        self.session, self.chat = self.app.session, self.app.chat

    @property
    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    @property
    def contents(self):
        return [entry.content for entry in self.session.conversation.path]

    async def until(self, condition):
        try:
            async with asyncio.timeout(20):
                while not condition():
                    await self.pilot.pause()
        except TimeoutError:
            pytest.fail(f"still waiting, with this on the screen:\n{self.screen}")

    async def sees(self, text):
        await self.until(lambda: text in self.screen)

    async def settle(self):
        await self.pilot.pause()
        await self.until(lambda: not self.session.runner.jobs or self.engine.paused.is_set())
        await self.session.archive.call(lambda store: None)
        await self.pilot.pause()

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def say(self, text, *replies):
        self.engine.replies += replies
        self.chat.composer.put(text)
        await self.pilot.pause()
        await self.press("enter")

    async def finish(self):
        self.engine.release()
        await self.until(lambda: not self.session.live)
        await self.settle()


@pytest.fixture
def chat():
    @asynccontextmanager
    async def opened(size=(80, 24), conversation=None, starter=False, engine=None, **values):
        engine = engine or Scripted()
        settings = Settings(**{"model": "script", **values})
        session = Session(settings, lambda _: engine, conversation)
        try:
            async with Tokenglass(session, starter).run_test(size=size, notifications=True) as pilot:
                user = User(pilot, engine)
                await user.settle()
                yield user
        finally:
            session.close()

    return opened
