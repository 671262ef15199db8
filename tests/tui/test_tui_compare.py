from dataclasses import replace

import pytest

from support.scripted import PAUSE
from tokenglass.engine import InputError
from tokenglass.engine.conversations.store import Store


async def test_another_temperature_side_by_side_and_keeping_it(chat):
    async with chat() as user:
        await user.say("Go", "One two three")
        await user.say("/compare --temp 1.5", "One two four five")
        await user.sees("parts at token 3: ·four")
        sent = user.engine.requests[-1]
        assert (sent.settings.temperature, sent.settings.seed, len(sent.messages)) == (1.5, 7, 1)
        for left, right in (("temperature 0.7", "temperature 1.5"), ("4 tokens", "5 tokens"), ("·three", "·four")):
            assert any(left in row[:40] and right in row[40:] for row in user.screen.splitlines())
        await user.press("right", "enter")
        await user.sees("‹ 2/2 › temperature 1.5")
        assert user.contents == ["Go", "One two four five"]
        assert (user.session.settings.temperature, user.session.settings.seed) == (1.5, None)
    async with chat(conversation=Store().load()) as user:
        assert (user.session.settings.temperature, user.session.settings.seed) == (1.5, None)
        await user.say("/compare")
        await user.sees("parts at token 3")
        assert not user.engine.requests


@pytest.mark.parametrize("key", ["enter", "escape"])
async def test_keeping_the_first_brings_back_its_model_and_what_followed_it(chat, key):
    async with chat() as user:
        await user.say("Go", "Hello there")
        await user.say("More", "Later")
        await user.press("tab", "home", "down")
        user.engine.loaded = replace(user.engine.loaded, fingerprint="f2", title="Other")
        user.engine.replies.append(["Hel", PAUSE, "lo", " you"])
        await user.press("v", *"other.gguf", "enter")
        await user.sees("Writing")
        await user.until(user.engine.paused.is_set)
        await user.finish()
        await user.sees("parts at token 2: ·there")
        assert "parts at token 3: ·you" in user.screen and user.engine.requests[-1].settings.model == "other.gguf"
        await user.press(key)
        await user.until(lambda: user.engine.loads[-1].model == "script")
        assert user.contents == ["Go", "Hello there", "More", "Later"]


async def test_the_same_text_a_refusal_and_a_wrong_flag(chat):
    async with chat() as user:
        await user.say("Go", "Same")
        await user.say("/compare top_k=3", "Same")
        await user.sees("The two texts are the same")
        await user.press("escape")
        await user.say("/compare top_k=3", InputError("it is refused"))
        await user.sees("It is refused")
        await user.say("/compare --tmep 3")
        await user.sees("Unknown setting")
        assert user.session.settings.top_k == 40 and user.app.screen is user.chat
