"""Tools that run, with a real MCP server."""

import json
from contextlib import closing

import pytest

from support.mcp_files import calls_made, server_file
from support.scripted import PAUSE
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Done, Prompt
from tokenglass.engine.markers import Framing
from tokenglass.engine.text.call_format import HERMES
from tokenglass.engine.tools.server_file import read_server_file
from tokenglass.engine.tools.toolbox import Limits, Toolbox


def calling(*calls, ending="tool_calls"):
    texts = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': values})}\n</tool_call>" for name, values in calls]
    return [Prompt(1, 7, "p", [1], 0, framing=Framing(calling=HERMES)), "\n".join(texts), Done(ending, 9)]


def adding(number):
    return "add", {"a": number, "b": 1}


@pytest.fixture(scope="module")
def shared_toolbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    with closing(Toolbox(read_server_file(server_file(folder), print), (), Limits(rounds=3))) as toolbox:
        toolbox.start(print)
        toolbox.folder = folder
        yield toolbox


@pytest.fixture
def toolbox(shared_toolbox):
    shared_toolbox.allowed.clear()
    (shared_toolbox.folder / "calls").unlink(missing_ok=True)
    return shared_toolbox


async def test_a_call_waits_for_a_yes_and_anything_else_refuses_it(chat, toolbox):
    async with chat(toolbox=toolbox) as user:
        await user.say("Sum", calling(adding(1), adding(2), adding(3)))
        await user.sees("Run add? · 2 more")
        assert '? Waits for your yes: add {"a": 1, "b": 1}' in user.screen
        assert calls_made(toolbox.folder) == [] and '"add"' in user.engine.requests[0].settings.tools
        await user.say("n")
        await user.say("yes, but not that")
        await user.say("y", "Four.")
        await user.sees("Four.")
        results = [message.content for message in user.engine.requests[-1].messages[2:]]
        assert results[0] == "The user did not allow this call." and results[1].endswith("yes, but not that")
        assert results[2] == "4" and calls_made(toolbox.folder) == ["add 3 1"]
        assert "add · not run" in user.screen and user.session.settings.tools is None
        assert user.chat.composer.sent_texts == ["Sum", "yes, but not that"]


async def test_an_allowed_tool_runs_unasked_up_to_the_limit_of_rounds(chat, toolbox):
    async with chat(toolbox=toolbox) as user:
        await user.say("Count", *(calling(adding(number)) for number in range(4)))
        await user.say("a")
        await user.sees("--max-rounds")
        assert len(calls_made(toolbox.folder)) == 3 and "Run add?" in user.screen


async def test_a_call_that_was_stored_or_cut_short_does_not_run_unasked(chat, toolbox):
    toolbox.allowed.add("add")
    async with chat(toolbox=toolbox) as user:
        await user.say("Sum", calling(adding(1), adding(2), ending="cancelled"))
        await user.sees("Run add?")
    async with chat(toolbox=toolbox, conversation=Store().load()) as user:
        await user.sees("Run add? · 1 more")
        assert calls_made(toolbox.folder) == []
        await user.say("y")
        await user.until(lambda: len(user.contents) == 3 and user.session.call_awaiting_yes)
        await user.settle()
        assert calls_made(toolbox.folder) == ["add 1 1"] and not user.session.running_call


async def test_all_of_a_call_is_shown_before_the_yes_and_escape_ends_the_wait(chat, toolbox):
    async with chat(toolbox=toolbox) as user:
        await user.say("Go", calling(("hang", {"text": "line\n" * 30 + "the hidden end"})))
        await user.sees("the hidden end")
        await user.say("y")
        await user.sees("Running hang")
        await user.press("escape")
        await user.sees("Stopped waiting for hang")
        assert len(user.contents) == 2 and user.session.call_awaiting_yes


async def test_what_was_typed_before_the_question_is_no_answer_to_it(chat, toolbox):
    async with chat(toolbox=toolbox) as user:
        prompt, *rest = calling(adding(1))
        await user.say("Sum", [prompt, PAUSE, *rest])
        await user.press("a")
        await user.finish()
        await user.press("enter")
        assert "Run add?" in user.screen and not toolbox.allowed
        await user.say("n")
        await user.until(lambda: user.chat.composer.text == "a")
