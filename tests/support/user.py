"""Someone at the keyboard of an app under test."""

import asyncio

import pytest


class User:
    """Types into an app over a scripted engine, and waits for what it does."""

    def __init__(self, pilot, engine):
        self.pilot = pilot
        self.app = pilot.app
        self.engine = engine
        self.session = self.app.session
        self.chat = self.app.chat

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
        """Waits until the engine is idle or paused, the archive has caught up, and the screen shows it."""
        await self.pilot.pause()
        await self.until(lambda: not self.session.runner.busy or self.engine.paused.is_set())
        await self.session.store.call(lambda store: None)
        await self.pilot.pause()

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def say(self, text, *replies):
        """Sends a message, after giving the engine these replies to play."""
        self.engine.replies += replies
        self.chat.composer.put(text)
        await self.pilot.pause()
        await self.press("enter")

    async def finish(self):
        """Lets a paused reply run to its end."""
        self.engine.release()
        await self.until(lambda: not self.session.live_reply)
        await self.settle()
