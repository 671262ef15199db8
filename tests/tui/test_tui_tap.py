import httpx

from support.server import scripted, stream
from support.tapping import tapped
from support.user import User
from tokenglass.engine import Settings, connect
from tokenglass.tui.session import Session
from tokenglass.tui.tap import TapApp


async def test_an_exchange_is_listed_opened_and_explained():
    body = {"model": "tiny", "stream": True, "messages": [{"role": "user", "content": "[b]News?\x1b[2J"}]}
    body["tools"] = [{"function": {"name": "lookup"}}]
    with scripted(stream("TheĠlatest", "ĠnewsĊĊInĠtheĠworld")) as server, tapped(server.url) as tap:
        session = Session(Settings(url=server.url), connect)
        app = TapApp(session, tap, tap.finished)
        async with app.run_test(size=(100, 30)) as pilot:
            app.session = session
            app.chat = None
            user = User(pilot, None)
            await user.sees(f"Point your client at {tap.url}")
            httpx.post(f"{tap.url}/v1/chat/completions", json=body, trust_env=False)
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
        session.close()
