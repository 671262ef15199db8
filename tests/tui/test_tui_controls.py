"""The sampling bar, the live counts and the page of plots."""

import re
import threading
from collections import defaultdict

import pytest
from PIL import Image

from support.agent import TOOLS
from support.scripted import PAUSE
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.events import Batch, Notice
from tokenglass.engine.worker.handles import context_use
from tokenglass.tui.column_chart import column_chart
from tokenglass.tui.theme import SCHEMES


def real_engine():
    """An engine with what a User expects of a scripted one."""
    engine = Engine()
    engine.replies = []
    engine.paused = threading.Event()
    return engine


def column(user, name):
    """A column of the sampling preview, as the figures on the screen."""
    rows = [re.findall(r"[<\d.]+%", row) for row in user.screen.splitlines()]
    return [row[("model", "was", "now").index(name)] for row in rows if len(row) == 3]


async def test_the_arrow_keys_step_the_samplers_and_a_change_in_mid_reply_is_pending(chat):
    async with chat(temperature=0) as user:
        assert "temp 0  top-k 40  top-p 0.95  repeat 1" in user.screen
        await user.say("Go", ["One", PAUSE, " two"])
        await user.press("ctrl+s", "up", "up", "right", "down", "right", "up", "delete", "escape")
        assert "temp 0→0.2  top-k 40→30  top-p 0.95" in user.screen and "pending" in user.screen
        assert user.session.live_reply and user.chat.composer.has_focus
        await user.finish()
        assert "temp 0.2  top-k 30" in user.screen and "pending" not in user.screen
        await user.say("More")
        assert user.engine.requests[-1].settings.temperature == 0.2


async def test_the_preview_is_what_the_real_samplers_give(chat, starter):
    engine = real_engine()
    values = {"model": str(starter), "threads": 1, "seed": 1, "max_tokens": 3, "draft": "off"}
    async with chat((100, 40), engine=engine, top_k=3, top_p=1, min_p=0, temperature=1, **values) as user:
        await user.say("Name a colour, such as red.")
        await user.press("ctrl+t", "end", "s")
        await user.until(lambda: len(column(user, "now")) == 10)
        of_the_model = column(user, "model")
        assert column(user, "now") == column(user, "was") and column(user, "now")[2] != "0.0%"
        await user.press("right", "down")
        await user.until(lambda: column(user, "now")[2] == "0.0%")
        first, second = (float(figure.strip("%")) for figure in of_the_model[:2])
        assert float(column(user, "now")[0].strip("%")) == pytest.approx(100 * first / (first + second), abs=0.5)
        assert "cut by top_k" in user.screen and len(user.session.conversation.entries) == 2


async def test_the_form_can_be_left_without_its_changes(chat):
    async with chat() as user:
        for key, thinking in (("ctrl+c", "auto"), ("escape", "on")):
            await user.press("f4", *"thinking", "enter")
            assert "Ctrl+C discard" in user.screen and "Ctrl+R as a preset" in user.screen
            await user.press(key)
            assert user.session.settings.thinking == thinking


@pytest.mark.parametrize(("size", "shown"), [((80, 24), "{}/2,048"), ((160, 48), "{} of 2,048")])
async def test_the_counts_move_in_the_same_frame_as_the_text(chat, size, shown):
    async with chat(size) as user:
        await user.say("Go", ["One", PAUSE, "Two", Batch(1, "decode", 40, [1], kv_used=41), PAUSE])
        user.chat._frame_timer.stop()
        user.engine.release()
        await user.until(lambda: user.session.recording.kv_used == 41)
        user.chat._draw_frame()
        await user.sees("OneTwo")
        assert "2 tokens" in user.screen and shown.format(41) in user.screen


async def test_the_cache_panel_keeps_its_figures_after_another_job_and_says_of_when(chat):
    async with chat((160, 48)) as user:
        await user.say("Go", "One two")
        assert "42 of 2,048" in user.screen and "at the last reply" not in user.screen
        await user.session.runner.run(user.session.settings, lambda *_: None)
        await user.sees("at the last reply")
        assert "42 of 2,048" in user.screen


async def test_show_gives_the_values_in_force(chat):
    async with chat(dry_multiplier=0.8) as user:
        await user.say("/show")
        text = user.session.notes[-1].text
    assert "unset" not in text and "dry_base" not in text
    assert all(item in text for item in ("context=2048", "threads=2", "gpu_layers=2 of 4", "dry_multiplier=0.8"))


def test_a_chart_starts_at_zero_and_leaves_a_gap_for_what_was_not_measured():
    rows = column_chart([100, None, 50], "{:.0f} ms".format, width=20, height=2, colours=SCHEMES["dark"])
    assert ["".join(segment.text for segment in row).rstrip() for row in rows] == [
        "      100 ms ┤█",
        "           0 ┤█ – █",
        "              1 2 3",
    ]


async def test_the_page_plots_the_turns_and_divides_the_context(chat, tiny_eyes, tmp_path):
    (tmp_path / "a.txt").write_text("x" * 100)
    Image.new("RGB", (32, 32)).save(tmp_path / "b.png")
    values = {**tiny_eyes(), "max_tokens": 2, "system": "s" * 20, "seed": 1}
    async with chat((160, 48), engine=real_engine(), **values) as user:
        await user.say(f"/file {tmp_path}/a.txt")
        await user.sees("a.txt, 119 tokens")  # a byte is a token
        await user.say(f"{user.chat.composer.text}/image {tmp_path}/b.png")
        await user.sees("image 1")
        await user.settle()
        await user.say(f"{user.chat.composer.text}Why?")
        await user.say("q" * 30)
        await user.press("f8")
        await user.sees("File: a.txt")
        tokens = defaultdict(int)
        for row in user.screen.splitlines():
            share = re.match(r"\s*(.+?)\s+(\d+)\s+\d+%", row[80:])
            if share:
                tokens[share[1]] += int(share[2])
        assert (tokens["System prompt"], tokens["File: a.txt"], tokens[f"2  You: {'q' * 30}"]) == (20, 118, 30)
        assert tokens["Image: b.png"] >= user.session.recording.image_tokens > 0
        assert f"{sum(tokens.values())} of " in user.screen
        assert all(title in user.screen for title in ("First token", "Speed", "Cache"))


def test_tools_are_counted_and_reasoning_only_while_the_template_keeps_it(tiny, templates):
    messages = [Message("user", "Hi"), Message("assistant", f"<think>{'r' * 50}</think>Yes"), Message("user", "So")]
    with Engine(model=tiny(template=templates["Qwen-Qwen3-0.6B"]), threads=1) as engine:
        plain = engine.call(context_use.measure, Request(messages, engine.settings), [[], [], []])
        with_tools = engine.call(context_use.measure, Request(messages, engine.settings.changed(tools=TOOLS)), [[]] * 3)
    assert [message.total for message in plain.messages] == [2, 3, 2] and plain.tools == 0
    assert with_tools.tools == with_tools.total - plain.total > len("get_weather")


async def test_the_preview_waits_for_a_first_token_and_typing_goes_to_the_input(chat):
    async with chat() as user:
        await user.say("Go", [PAUSE, "One two"])
        await user.press("ctrl+s")
        await user.finish()
        await user.sees("token 1 of 3")
        await user.press(*"so what")
        assert user.chat.composer.text == "so what"


async def test_a_notice_that_every_reply_gets_is_spelt_out_once(chat):
    async with chat(size=(80, 40)) as user:
        await user.say("One", [Notice("Not sent: threads."), "First"])
        await user.say("Two", [Notice("Not sent: threads."), "Second"])
        await user.sees("notes as above")
        await user.say("Three", [Notice("Not sent: top_k."), "Third"])
        await user.sees("Not sent: top_k.")
        assert (user.screen.count("Not sent: threads."), user.screen.count("notes as above")) == (1, 1)
