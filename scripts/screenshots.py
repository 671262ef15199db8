"""Makes the images in docs/images from a real chat. Needs rsvg-convert, llama-server, Fira Code and a CJK font.

python scripts/screenshots.py [MODEL [THREADS]]
"""

import asyncio
import json
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from queue import Queue

import httpx
from pairs import temporary_home
from PIL import Image, ImageDraw
from rich.cells import cell_len

from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings, connect
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources import projectors
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.remote.launch import LaunchedServer
from tokenglass.tui.app import Tokenglass
from tokenglass.tui.session import Session
from tokenglass.tui.tap import TapApp

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CELL_WIDTH = 12.2  # pixels, in Rich's SVG
TEXT_ELEMENT = re.compile(
    r"""
    <text
    (?P<style>[ ]class="[^"]*-r\d+")
    [ ]x="(?P<x>[\d.]+)"
    (?P<y>[ ]y="[\d.]+")
    [^>]*>
    (?P<text>[^<]*)
    </text>
    """,
    re.VERBOSE,
)
ENTITY_OR_CHARACTER = re.compile(r"&[^;]+;|.")
NO_BREAK_SPACE = "&#160;"


def split_into_cells(element):
    """Rewrites a match of TEXT_ELEMENT as one element for each character, since librsvg ignores textLength."""
    cells = []
    column = 0
    for character in ENTITY_OR_CHARACTER.findall(element["text"]):
        if character != NO_BREAK_SPACE:
            x = float(element["x"]) + column * CELL_WIDTH
            cells.append(f'<text{element["style"]} x="{x:.1f}"{element["y"]}>{character}</text>')
        is_entity = len(character) > 1
        column += 1 if is_entity else cell_len(character)
    return "".join(cells)


def save(app, name):
    """Saves the app's screen as a PNG in IMAGES."""
    svg = TEXT_ELEMENT.sub(split_into_cells, app.export_screenshot())
    subprocess.run(["rsvg-convert", "--width=1200", "-o", IMAGES / f"{name}.png"], input=svg.encode(), check=True)


async def shoot_chat(session):
    """Saves the chat, its plots, the samplers, a comparison, the token inspector, the lens and the diagnostics."""
    app = Tokenglass(session)
    async with app.run_test(size=(128, 42)) as pilot:

        async def until(condition):
            while not condition():
                await asyncio.sleep(0.2)
            await pilot.pause(0.6)

        async def say(text):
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

        await pilot.press("escape", "escape")
        await pilot.resize_terminal(136, 32)
        await say(f"/file {ROOT / 'docs' / 'tune.md'}")
        await until(lambda: "tokens" in app.chat.composer.text)
        await say(f"{app.chat.composer.text}Sum this up in one sentence.")
        await say("Name three rivers.")
        await pilot.press("f8")
        await pilot.pause(1)
        save(app, "stats")

        await pilot.press("escape", "ctrl+n")
        await pilot.resize_terminal(100, 30)
        session.settings = session.settings.changed(max_tokens=90)
        await say("Describe the sea in two sentences.")
        await pilot.press("ctrl+s", "up", "up", "up", "up", "up", "right", "down", "down", "down", "down")
        await until(lambda: not session.busy)
        save(app, "sampling")

        await pilot.press("delete", "left", "delete", "escape")
        await pilot.resize_terminal(110, 22)
        await say("/compare --temp 1.2")
        await until(lambda: not session.busy)
        save(app, "compare")

        await pilot.press("escape")
        await until(lambda: app.screen is app.chat)
        await pilot.press("ctrl+n", "f3")
        await pilot.resize_terminal(128, 38)
        app.chat.wants_panels = False
        session.settings = session.settings.changed(raw=True, temperature=0, max_tokens=300)
        await say("埼玉県、埼玉県、埼玉県、")
        save(app, "diagnostics")


def draw_house(file):
    picture = Image.new("RGB", (640, 480), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 360, 640, 480), "forestgreen")  # the grass
    draw.ellipse((480, 30, 600, 150), "gold")  # the sun
    draw.rectangle((160, 220, 400, 400), "white")  # the wall
    draw.polygon((130, 220, 280, 90, 430, 220), "firebrick")  # the roof
    draw.rectangle((250, 300, 310, 400), "saddlebrown")  # the door
    picture.save(file)


async def shoot_image(session, picture):
    """Saves a chat about a picture."""
    app = Tokenglass(session)
    async with app.run_test(size=(128, 34)) as pilot:
        await pilot.press("f3")
        for text in (f"/image {picture}", "What is in this picture?"):
            await pilot.pause(5)
            app.chat.composer.put(app.chat.composer.text + text)
            await pilot.press("enter")
        while session.live_reply:
            await pilot.pause(0.5)
        await pilot.pause(1)
        save(app, "image")


def send_requests(url):
    """Sends a conversation whose system prompt has a clock, a request for its title, and two that go wrong."""

    def ask(system, *texts, **settings):
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        body = {"model": "smollm2", "messages": [{"role": "system", "content": system}, *turns], "seed": 1}
        body |= {"stream": True, "max_tokens": 48, **settings}
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60, trust_env=False)
        chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])

    rules = "You are a guide to the rivers and lakes of Europe. Be brief and kind."
    ask("Give this a short title.", "Name a river.", max_tokens=8)
    ask("Sum this up.", "word " * 600)
    ask("Greet the user.", "Say hello.", presence_penalty=-9)
    texts = []
    for clock, question in (("10:00", "Name a river."), ("10:00", "Where does it rise?"), ("10:01", "And a lake?")):
        texts.append(question)
        texts.append(ask(f"It is {clock}. {rules}", *texts))


async def shoot_tap(model):
    """Saves the tap's list of a client's exchanges with llama-server."""
    exchanges = Queue()
    command = f"llama-server -m {shlex.quote(model)} -a smollm2 -c 512 --port {{port}}"
    with LaunchedServer(command, timeout=60) as server:
        settings = Settings(url=server.url)
        with Tap(settings, port=0, listener=exchanges.put) as tap, closing(Session(settings, connect)) as session:
            send_requests(tap.url)
            app = TapApp(session, tap, exchanges)
            async with app.run_test(size=(128, 22)) as pilot:
                await pilot.pause(3)
                save(app, "tap")


def main():
    model_spec = sys.argv[1] if len(sys.argv) > 1 else STARTER
    threads = int(sys.argv[2]) if len(sys.argv) > 2 else None
    # The models are found before the home changes, so that those already converted are used.
    model = str(resolve(model_spec))
    vision_model = resolve(VISION_MODEL)
    projector = projectors.find(VISION_MODEL, read_header(vision_model), silent)[0]

    with temporary_home() as home:
        settings = Settings(model=model, threads=threads, seed=1, max_tokens=300)
        with closing(Session(settings, connect)) as session:
            asyncio.run(shoot_chat(session))

        picture = home / "house.png"
        draw_house(picture)
        settings = Settings(
            model=str(vision_model), mmproj=str(projector), image_max_tokens=64, temperature=0, max_tokens=60
        )
        with closing(Session(settings, connect)) as session:
            asyncio.run(shoot_image(session, picture))

        asyncio.run(shoot_tap(model))


if __name__ == "__main__":
    main()
