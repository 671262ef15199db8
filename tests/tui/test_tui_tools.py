from dataclasses import replace

from support.agent import TOOLS
from support.scripted import PAUSE
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.events import Done, Prompt
from tokenglass.engine.markers import Framing
from tokenglass.engine.text.call_format import HERMES


def calling(*cities):
    texts = [
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in cities
    ]
    return [Prompt(1, 7, "p", [1], 0, framing=Framing(calling=HERMES)), "\n".join(texts), Done("tool_calls", 9)]


async def test_calls_show_as_blocks_and_each_gets_its_result(chat, tmp_path):
    file = tmp_path / "tools.json"
    file.write_text(TOOLS)
    async with chat() as user:
        await user.say(f"/tools {file}")
        await user.sees("get_weather(city)")
        await user.say("Both?", calling("Oslo", "[red]Rome"))
        await user.sees("Result of get_weather · 1 more")
        assert 'city: "[red]Rome"' in user.screen and "<tool_call>" not in user.screen
        await user.press("tab", "m")
        await user.sees("<tool_call>")
        await user.press("m", "escape")
        await user.say("Snow")
        assert len(user.engine.requests) == 1
        await user.say("Sun", "Pack for both.")
        _, made, *results = user.engine.requests[-1].messages
        assert [(each.role, each.content, each.parts[0].id) for each in results] == [
            ("tool", text, call.id) for text, call in zip(("Snow", "Sun"), made.calls, strict=True)
        ]
        assert "Result of" not in user.screen
    async with chat(conversation=Store().load()) as user:
        await user.sees("Tool result")
        assert "get_weather" in user.session.settings.tools
        await user.say("/clear")
        assert user.session.settings.tools is None


async def test_a_call_streams_and_can_be_answered_with_words(chat):
    async with chat(tools=TOOLS) as user:
        prompt, text, done = calling("Oslo")
        await user.say("Go", [prompt, text[:50], PAUSE, text[50:], done])
        await user.sees("get_weather · being written")
        await user.finish()
        await user.say("/say Never mind", "Fine.")
        assert user.engine.requests[-1].messages[-1].role == "user"


async def test_the_inspector_shows_what_a_grammar_removed(chat):
    async with chat() as user:
        token = replace(user.engine.token("{", 100), masked=0.93, allowed=2)
        token.top[1] = token.top[1]._replace(final=0.0, fate="grammar")
        await user.say("Go", [token])
        await user.press("ctrl+t")
        assert all(text in user.screen for text in ("cut 93.0%", "2 tokens", "cut by grammar"))
