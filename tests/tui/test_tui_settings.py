"""Settings across presets, models and conversations, and the context's growth in the panels."""

from dataclasses import replace

import pytest

from support.scripted import PAUSE, Scripted
from tokenglass.configs import loader, paths, per_model
from tokenglass.diagnostics import traces
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Grown


async def test_a_preset_keeps_what_is_in_force(chat):
    engine = Scripted()
    engine.loaded.advice = {"temperature": (0.3, "GGUF")}
    async with chat(engine=engine, threads=3, context=8192, cache_type_k="q8_0") as user:
        await user.press("f4", "ctrl+r")
        await user.press(*"mine", "enter")
        await user.sees("Saved to")
    saved = loader.load({}, loader.layers(["mine"], []))
    assert (saved.threads, saved.context, saved.cache_type_k, saved.temperature) == (3, 8192, "q8_0", 0.3)


@pytest.mark.parametrize(
    ("model", "has_template", "raw", "rope_scale"),
    [("me/instruct", True, False, None), ("me/other-base", False, True, None), ("me/base:q4_k_m", True, True, 2)],
)
async def test_another_model_does_not_inherit_what_was_chosen_for_this_one(chat, model, has_template, raw, rope_scale):
    async with chat(model="me/base", raw=True, rope_scale=2) as user:
        assert "raw" in user.screen.splitlines()[0]
        user.engine.loaded = replace(user.engine.loaded, has_template=has_template)
        await user.say(f"/model {model}")
        await user.say("Hello")
        sent = user.engine.requests[-1].settings
        assert (sent.model, sent.raw, sent.rope_scale) == (model, raw, rope_scale)
        assert ("raw" in user.screen.splitlines()[0], "Unset, because" in user.screen) == (raw, not rope_scale)


async def test_a_conversation_is_loaded_with_its_context_and_a_new_one_with_the_users(chat):
    async with chat(context=8192) as user:
        await user.say("Hi", "Hello")
    async with chat() as user:
        user.session.settings = user.session.settings.taking({"context": 512}, "settings.toml")
        await user.session.open(Store().load())
        assert user.engine.loads[-1].context == 8192
        await user.press("ctrl+n")
        assert (user.engine.loads[-1].context, user.session.settings.origin("context")) == (512, "settings.toml")


async def test_the_panel_shows_how_far_the_context_can_grow(chat):
    engine = Scripted()
    engine.loaded.context_limit = 4096
    async with chat((160, 48), engine=engine) as user:
        (row,) = (line for line in user.screen.splitlines() if "can grow to" in line)
        assert "4,096" in row and "of 2,048" in user.screen
        await user.say("Hi", ["A long ", Grown(2048, 4096, 90 << 20, engine.loaded.memory), "reply."])
        await user.sees("of 4,096")
        assert "can grow to" not in user.screen and "90.0 MiB" in user.screen


async def test_deleting_a_conversation_deletes_its_traces(chat):
    async with chat() as user:
        await user.say("Hi", "Hello")
        assert traces.stored()
        await user.press("ctrl+o")
        await user.sees("2 messages")
        await user.press("ctrl+d")
        await user.press("y", "enter")
        await user.until(lambda: not user.session.conversation.entries)
    assert (traces.stored(), Store().search()) == ([], [])


async def test_the_form_saves_what_was_chosen_for_this_model(chat):
    engine = Scripted()
    engine.loaded.fingerprint = "0123456789abcdef"
    async with chat(engine=engine, threads=3) as user:
        await user.press("f4", "ctrl+l")
        await user.sees("Saved")
    assert per_model.read(per_model.file_of("0123456789abcdef"))["threads"] == 3
    assert engine.loaded.advice["threads"] == (3, "saved for this model")
    assert not paths.settings_file().exists()


async def test_a_message_sent_during_the_first_load_is_no_earlier_reply(chat):
    engine = Scripted()
    engine.loaded.advice = {"temperature": (0.3, "GGUF")}

    def slow_load(*_):
        engine._wait(hanging=False)
        return engine.loaded

    engine.load = slow_load
    async with chat(engine=engine) as user:
        await user.say("Hi", ["Hello", PAUSE])
        await user.until(lambda: user.session.live_reply.details.get("settings"))
        engine.release()
        await user.sees("Hello")
        assert user.session.notes == []
