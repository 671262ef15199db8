import asyncio
import threading
from contextlib import asynccontextmanager

import httpx

from support import apis
from support.server import chunk, scripted, stream
from support.tapping import tapped
from support.user import User
from tokenglass.engine import Settings, connect
from tokenglass.tui.session import Session
from tokenglass.tui.tap import TapApp


@asynccontextmanager
async def watching(reply, size=(100, 30)):
    """A user at the tap's screen. `user.post(body)` sends a request through the tap."""
    with scripted(reply) as server, tapped(server.url) as tap:
        session = Session(Settings(url=server.url), connect)
        app = TapApp(session, tap, tap.finished)
        async with app.run_test(size=size) as pilot:
            app.session = session
            app.chat = None
            user = User(pilot, None)
            url = f"{tap.url}/v1/chat/completions"
            user.post = lambda body, **options: asyncio.to_thread(
                httpx.post, url, json=body, trust_env=False, **options
            )
            await user.sees(f"Point your client at {tap.url}")
            yield user, pilot
        session.close()


def asking(*texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"model": "tiny", "stream": True, "messages": messages}


async def test_an_exchange_is_listed_opened_and_explained():
    body = {"model": "tiny", "stream": True, "messages": [{"role": "user", "content": "[b]News?\x1b[2J"}]}
    body["tools"] = [{"function": {"name": "lookup"}}]
    async with watching(stream("TheĠlatest", "ĠnewsĊĊInĠtheĠworld")) as (user, pilot):
        await user.post(body)
        await user.sees("marker_leak")
        assert "[b]News?" in user.screen and "\x1b" not in user.screen
        for key, text in [
            ("enter", "TheĠlatestĠnews"),
            ("right", "You"),
            ("right", "lookup"),
            ("right", '"stream"'),
            ("right", "[DONE]"),
        ]:
            await pilot.press(key)
            await user.sees(text)
        await pilot.press("w")
        await user.sees("Verdict: server")


async def test_a_request_under_way_is_a_row_with_its_text_and_without_the_key():
    steps = threading.Semaphore(0)

    def slowly(_body):
        for write in (chunk("The key\x1b[2J is sk-01234"), chunk("56789abcdef, they say."), b"".join(stream())):
            steps.acquire(timeout=60)
            yield write

    async with watching(slowly) as (user, _):
        sending = asyncio.ensure_future(user.post(asking("Tell me."), headers={"X-Api-Key": "sk-0123456789abcdef"}))
        await user.sees("● waiting")
        await user.sees("Tell me.")
        steps.release()
        await user.sees("● writing")
        assert "The key" in user.screen and "sk-0" not in user.screen and "\x1b" not in user.screen
        steps.release()
        await user.sees("is [key], they say.")
        steps.release()
        await sending
        await user.sees("Conversation 1")
        assert "●" not in user.screen


async def test_rows_are_grouped_summed_up_and_searched():
    def answer(body):
        turns = len(body["messages"])
        reply = apis.chat("", apis.CALLS, prompt_tokens=300, cached_tokens=100) if turns > 1 else apis.chat()
        if "zero" in str(body):
            reply.records[-1]["usage"] = {"prompt_tokens": 0}
        return reply.wire()

    async with watching(answer, size=(80, 24)) as (user, pilot):
        for texts in (["About tides"], ["Count from zero"], ["About tides", apis.TEXT, "Read my notes"]):
            await user.post(asking(*texts) | {"stream_options": {"include_usage": True}})
        await user.sees("→ read ×2")
        screen = user.screen
        assert "on prompts · 33% cached · 1 fault" in screen.splitlines()[0]
        order = ["Conversation 2", "protocol_violation", "Conversation 1", "2 requests", "Read my notes"]
        assert sorted(order, key=screen.index) == order

        await pilot.press("slash", *"TODO.md", "enter")
        await user.sees("Only those with “TODO.md”")
        assert "Read my notes" in user.screen and "Conversation 2" not in user.screen
        await pilot.press("escape", "f")
        await user.sees("Only those with a fault")
        assert "Conversation 1" not in user.screen and "`usage.prompt_tokens` is 0" in user.screen
        await pilot.press("question_mark")
        await user.sees("The tap's keys and columns")
