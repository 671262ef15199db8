"""Make the images in docs/images from a real chat. Needs rsvg-convert, the Fira Code font and llama-server.

python scripts/screenshots.py [MODEL [THREADS]]
"""

import asyncio
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from queue import Queue

import httpx
from PIL import Image, ImageDraw
from rich.cells import cell_len
from textual.app import App

from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings, connect
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources import projectors
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.remote.launch import Launched
from tokenglass.tui.app import Tokenglass
from tokenglass.tui.session import Session
from tokenglass.tui.tap import TapApp

IMAGES = Path(__file__).parents[1] / "docs" / "images"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
CELL = 12.2  # pixels, in Rich's SVG


def on_grid(match: re.Match[str]) -> str:
    """librsvg ignores textLength, so put each character in its own cell."""
    before, start, after, text = match.groups()
    column, cells = 0, []
    for character in re.findall(r"&[^;]+;|.", text):
        if character != "&#160;":
            cells.append(f'<text{before} x="{float(start) + column * CELL:.1f}"{after}>{character}</text>')
        column += cell_len(character) if len(character) == 1 else 1
    return "".join(cells)


def save(app: App, name: str) -> None:
    svg = re.sub(
        r'<text( class="[^"]*-r\d+") x="([\d.]+)"( y="[\d.]+")[^>]*>([^<]*)</text>', on_grid, app.export_screenshot()
    )
    subprocess.run(["rsvg-convert", "--width=1200", "-o", IMAGES / f"{name}.png"], input=svg.encode(), check=True)


async def shoot(session: Session) -> None:
    app = Tokenglass(session)
    async with app.run_test(size=(128, 40)) as pilot:

        async def until(condition: Callable[[], object]) -> None:
            while not condition():
                await asyncio.sleep(0.2)
            await pilot.pause(0.6)

        async def say(text: str) -> None:
            app.chat.composer.put(text)
            await pilot.press("enter")
            await until(lambda: not session.live_reply)

        await until(lambda: session.runner.loaded)
        session.notes.clear()
        await say("What is the capital of France?")
        await say("Write a short Python function that checks whether a number is prime.")
        save(app, "chat")
        await pilot.resize_terminal(110, 32)
        await pilot.press("ctrl+t")
        await until(lambda: app.screen is not app.chat)
        await pilot.press("n", "n", "2")
        await pilot.pause(0.3)
        save(app, "inspector")
        await pilot.resize_terminal(110, 36)
        await pilot.press("L")
        await until(lambda: not getattr(app.screen, "job_running", True))
        save(app, "lens")
        await pilot.press("escape", "escape", "ctrl+n", "f3")
        await pilot.resize_terminal(128, 38)
        app.chat.wants_panels = False
        session.settings = session.settings.changed(raw=True, temperature=0)
        await say("埼玉県、埼玉県、埼玉県、")
        save(app, "diagnostics")


async def shoot_image(session: Session, file: Path) -> None:
    draw = ImageDraw.Draw(picture := Image.new("RGB", (640, 480), "skyblue"))
    draw.rectangle((0, 360, 640, 480), "forestgreen")
    draw.ellipse((480, 30, 600, 150), "gold")
    draw.rectangle((160, 220, 400, 400), "white")
    draw.polygon((130, 220, 280, 90, 430, 220), "firebrick")
    draw.rectangle((250, 300, 310, 400), "saddlebrown")
    picture.save(file)
    async with (app := Tokenglass(session)).run_test(size=(128, 34)) as pilot:
        await pilot.press("f3")
        for text in (f"/image {file}", "What is in this picture?"):
            await pilot.pause(5)
            app.chat.composer.put(app.chat.composer.text + text)
            await pilot.press("enter")
        while session.live_reply:
            await pilot.pause(0.5)
        await pilot.pause(1)
        save(app, "image")


async def shoot_tap(model: str) -> None:
    finished: Queue = Queue()
    with (
        Launched(f"llama-server -m {shlex.quote(model)} -a smollm2 -c 512 --port {{port}}", 60) as server,
        Tap(settings := Settings(url=server.url), 0, listener=finished.put) as tap,
        closing(Session(settings, connect)) as session,
    ):
        turns = [
            ("10:00", "Name a river.", {}),
            ("10:00", "Name a lake.", {}),
            ("10:00", "Sum up: " + "word " * 600, {}),
        ]
        for clock, text, more in (
            *turns,
            ("10:00", "Say hello.", {"presence_penalty": -9}),
            ("10:01", "Say hello.", {}),
        ):
            messages = [
                {"role": "system", "content": f"It is {clock}. Be brief and kind."},
                {"role": "user", "content": text},
            ]
            body = {"model": "smollm2", "messages": messages, "stream": True, "max_tokens": 48, "seed": 1, **more}
            httpx.post(f"{tap.url}/v1/chat/completions", json=body, timeout=60, trust_env=False)
        async with (app := TapApp(session, tap, finished)).run_test(size=(128, 18)) as pilot:
            await pilot.pause(3)
            save(app, "tap")


def main() -> None:
    model = str(resolve(sys.argv[1] if len(sys.argv) > 1 else STARTER))
    threads = int(sys.argv[2]) if len(sys.argv) > 2 else None
    seeing = str(resolve(SEEING)), str(projectors.find(SEEING, read_header(resolve(SEEING)), silent)[0])
    with tempfile.TemporaryDirectory() as home:
        os.environ["TOKENGLASS_HOME"] = home
        with closing(Session(Settings(model=model, threads=threads, seed=1, max_tokens=300), connect)) as session:
            asyncio.run(shoot(session))
        settings = Settings(model=seeing[0], mmproj=seeing[1], image_max_tokens=64, temperature=0, max_tokens=60)
        with closing(Session(settings, connect)) as session:
            asyncio.run(shoot_image(session, Path(home, "house.png")))
        asyncio.run(shoot_tap(model))


if __name__ == "__main__":
    main()
