"""Make the images in docs/images from a real chat. Needs rsvg-convert and the Fira Code font.

python scripts/screenshots.py [MODEL [THREADS]]
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich.cells import cell_len

from tokenglass.engine import Settings, connect
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.tui.app import Tokenglass
from tokenglass.tui.session import Session

IMAGES = Path(__file__).parents[1] / "docs" / "images"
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


def save(app: Tokenglass, name: str) -> None:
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
            await until(lambda: not session.live)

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
        await until(lambda: not getattr(app.screen, "running", True))
        save(app, "lens")
        await pilot.press("escape", "escape", "ctrl+n", "f3")
        await pilot.resize_terminal(128, 38)
        app.chat.wants_panels = False
        session.settings = session.settings.changed(raw=True, temperature=0)
        await say("埼玉県、埼玉県、埼玉県、")
        save(app, "diagnostics")


def main() -> None:
    model = str(resolve(sys.argv[1] if len(sys.argv) > 1 else STARTER))
    threads = int(sys.argv[2]) if len(sys.argv) > 2 else None
    with tempfile.TemporaryDirectory() as home:
        os.environ["TOKENGLASS_HOME"] = home
        session = Session(Settings(model=model, threads=threads, seed=1, max_tokens=300), connect)
        try:
            asyncio.run(shoot(session))
        finally:
            session.close()


if __name__ == "__main__":
    main()
