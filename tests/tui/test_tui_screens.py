import os
import re
import threading
from pathlib import Path

import pytest

from support.scripted import Scripted
from tokenglass.configs import loader
from tokenglass.diagnostics.doctor import runner
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine import Engine, InputError
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Token
from tokenglass.engine.models.sources.stores import STARTER

REPLY = "## Plan\n\n1. Boil **water**\n2. Add 埼玉 tea 🍵\n\n"
REPLY += "```python\nprint('done')\n```\n\n| a | b |\n|---|--:|\n| x | 12 |"


def matches_snapshot(name, screen):
    """UPDATE_SNAPSHOTS=1 writes them anew. The scripted engine's clock is fixed."""
    path = Path(__file__).parent / "snapshots" / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(screen + "\n", encoding="utf-8")
    assert screen + "\n" == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_snapshots(chat, size):
    async with chat(size) as user:
        await user.say("Make tea", REPLY)
        if size[0] > 80:
            await user.press("f3")
            await user.sees("3.0 GiB of 8.0 GiB")
        await user.sees("2,012 left")
        matches_snapshot(f"chat-{size[0]}", user.screen)
        await user.press("ctrl+t", "right", "tab")
        matches_snapshot(f"inspector-{size[0]}", user.screen)


async def test_branching_from_an_alternative(chat):
    async with chat() as user:
        await user.say("Go", "One two three")
        await user.press("ctrl+t", "right", "2")
        assert "moved by penalties" in user.screen and "cut by top_p" in user.screen
        user.engine.replies.append(" end")
        await user.press("enter")
        await user.until(lambda: user.contents == ["Go", "One other end"])
        assert user.engine.requests[-1].prefix_ids == [user.engine.id("One"), user.engine.id(" other")]
        await user.press("ctrl+t")
        await user.press("right")
        assert "picked by you" in user.screen
        await user.press("right", "3", "enter")
        assert user.contents == ["Go", "One other"] and len(user.engine.requests) == 2


async def test_another_model_continues_from_the_text(chat):
    async with chat() as user:
        await user.say("Go", "One two")
        user.engine.loaded.fingerprint = "f2"
        await user.say("/continue", " three")
        await user.say("/continue", " four")
        assert user.engine.requests[-1].prefix_ids == [] and user.contents[-1] == "One two three four"


async def test_a_character_assembles_and_a_finding_is_marked(chat):
    parts = [Token(1, "åŁ", "e59f", "", 1, pending="e59f"), Token(2, "¼", "bc", "埼", 2)]
    async with chat((160, 48)) as user:
        await user.press("f3")
        await user.say("Go", ["TheĠlatestĠnewsĠisĠgoodĊĊInĠshort", *parts])
        assert (
            user.screen.count("e5 9f") == 2 and "▲ marker_leak" in user.screen and "✓ matches the file" in user.screen
        )
        assert any(s.style == user.chat.transcript.colours.fault for row in user.chat.transcript.lines for s in row)


async def test_commands_complete_and_change_settings(chat):
    async with chat() as user:
        await user.press(*"/pres", "tab", "p", "enter")
        assert user.session.settings.temperature == 0.2
        await user.say("/set top_p 7")
        await user.sees("must be a number")
        await user.say("/sett")
        await user.press(*"top_k", "enter")
        await user.press("5", "enter")
        await user.press("ctrl+d", "escape")
        assert user.session.settings.top_k == loader.load().top_k == 5
        await user.say("/regne")
        await user.sees("/regen?")
        await user.press("ctrl+p", *"theme")
        await user.sees("/theme")
        await user.until(lambda: "/regen " not in user.screen)
        await user.press("enter")
        await user.until(lambda: user.app.theme == "tokenglass-light")
        assert len(user.engine.loads) == 1 and not user.engine.requests


async def test_a_failed_switch_brings_the_old_model_back(chat):
    async with chat() as user:
        await user.press("f6")
        assert user.engine.loads[-1].watch == "layers"
        user.engine.load_error = InputError("no such file: b.gguf")
        await user.say("/model b.gguf")
        await user.sees("earlier settings are back")
        assert user.session.settings.model == Store().last_model() == "script"


async def test_the_first_model_is_picked_or_the_starter_or_the_last(chat):
    async with chat(model=None) as user:
        await user.sees("Choose a model")
        await user.press("escape")
        await user.say("Hello")
        await user.sees("No model is chosen")
    async with chat(model=None, starter=True) as user:
        await user.sees("It is tiny")
    async with chat(model=None, engine=Scripted()) as user:
        await user.until(lambda: user.engine.loads)
        assert user.engine.loads[0].model == STARTER


async def test_every_page_opens_and_survives_a_tiny_window(chat, monkeypatch):
    monkeypatch.setattr(runner, "examine", lambda *_, **__: iter([Result("fail", "Bad [red]", id="state.reset")]))
    async with chat(trace=False) as user:
        await user.say("Go", REPLY)
        user.session.recorded_entry = None
        await user.press("f2", "f3")
        pages = {"prompt": "4 cached", "doctor": "Bad [red]", "why": "no trace", "log": "Nothing", "help": "Ctrl+J"}
        for name, text in {**pages, "tokens": "Alternatives", "settings": "top_k", "panels": "Plan"}.items():
            await user.say(f"/{name}")
            if name != "panels":
                await user.sees(text)
            for size in ((6, 3), (80, 24)):
                await user.pilot.resize_terminal(*size)
            await user.press("escape")
            assert user.app.screen is user.chat


@pytest.mark.parametrize("no_color", [True, False])
async def test_no_color(chat, monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", "1") if no_color else monkeypatch.delenv("NO_COLOR", raising=False)
    async with chat() as user:
        await user.say("Go", REPLY)
        styles = [s.style for strip in user.app.screen._compositor.render_strips() for s in strip if s.style]
        colours = {colour.triplet for style in styles for colour in (style.color, style.bgcolor) if colour}
        assert "Boil water" in user.screen and styles
        assert any(len(set(colour)) > 1 for colour in colours if colour) != no_color


async def test_each_value_shows_where_it_came_from(chat):
    engine = Scripted()
    engine.loaded.advice = {"temperature": (0.6, "generation_config.json")}
    async with chat(engine=engine, size=(120, 40)) as user:
        await user.say("/show temperature")
        await user.sees("temperature = 0.6 (generation_config.json)")
        await user.say("/set temperature 0.7")
        await user.say("Go", "One")
        await user.say("/set temperature default")
        await user.say("Again", "Two")
        assert [each.details["settings"]["temperature"] for each in user.session.conversation.path[1::2]] == [0.7, 0.6]
        await user.press("f4")
        await user.sees("0.6 (generation_config.json)")


async def test_the_lens_maps_a_real_reply(chat, tiny):
    engine = Engine()
    engine.paused = threading.Event()
    engine.replies = []
    async with chat(engine=engine, model=tiny(), threads=1, max_tokens=5, temperature=0, ignore_eos=True) as user:
        await user.say("Go")
        await user.press("ctrl+t", "L")
        await user.sees("each layer's guess")
        await user.until(lambda: not user.app.screen.job_running)
        rows = [line.split() for line in user.screen.splitlines() if re.match(r"\s*[0-3] +\d", line)]
        assert [row[0] for row in rows] == ["3", "2", "1", "0"]
        assert rows[0][1:6] == ["1"] * 5 != rows[3][1:6]  # greedy tokens lead at the last layer


async def test_the_diagnostics_pane_reopens_on_its_first_section(chat):
    async with chat((80, 24)) as user:
        await user.say("Go", REPLY)
        for _ in range(2):
            for title in ("Decode buffers", "Embedding path", "Findings", "Native log"):
                await user.press("f3")
                assert title in user.screen
            await user.press("f3")
            assert "Native log" not in user.screen


async def test_the_raw_command_points_to_the_setting_of_that_name(chat):
    async with chat() as user:
        await user.say("/raw true")
        await user.sees("/set raw true")
