"""Someone at the keyboard of an app under test."""

import asyncio

import pytest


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
        await self.until(lambda: not self.session.runner.busy or self.engine.paused.is_set())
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
        await self.until(lambda: not self.session.live_reply)
        await self.settle()
