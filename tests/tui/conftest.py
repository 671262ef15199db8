from contextlib import asynccontextmanager

import pytest

from support.scripted import Scripted
from support.user import User
from tokenglass.engine import Settings
from tokenglass.tui.app import Tokenglass
from tokenglass.tui.session import Session


@pytest.fixture
def chat():
    """Opens the app on a scripted engine, for the length of an `async with` block, and gives its User."""

    @asynccontextmanager
    async def opened(size=(80, 24), conversation=None, starter=False, engine=None, toolbox=None, **values):
        engine = engine or Scripted()
        settings = Settings(**{"model": "script", **values})
        session = Session(settings, lambda _: engine, conversation, toolbox)
        try:
            async with Tokenglass(session, starter).run_test(size=size, notifications=True) as pilot:
                user = User(pilot, engine)
                await user.settle()
                yield user
        finally:
            session.close()

    return opened
