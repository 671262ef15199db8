"""The main screen: it lays the widgets out and tells them when to redraw. Actions work on it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.timer import Timer

from tokenglass.configs import EngineError, InputError, visible
from tokenglass.engine import Interrupted
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.room import awaited, room
from tokenglass.tui.runner import FRAME
from tokenglass.tui.session import Session, sentence
from tokenglass.tui.theme import INKS
from tokenglass.tui.widgets.bars import KeyBar, StatusBar, TitleBar
from tokenglass.tui.widgets.canvas import Canvas
from tokenglass.tui.widgets.completions import Completions
from tokenglass.tui.widgets.composer import Composer
from tokenglass.tui.widgets.diagnostics import Diagnostics
from tokenglass.tui.widgets.panels import Panels
from tokenglass.tui.widgets.transcript import Transcript

_PANELS_FROM = 110  # columns


class Chat(Screen[None]):
    AUTO_FOCUS = "Composer"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.transcript, self.completions = Transcript(session), Completions(session)
        self.composer = Composer(self.submitted, self.dropped)
        self.panels, self.diagnostics, self.status = Panels(session), Diagnostics(session), StatusBar(session)
        self.wants_panels: bool | None = None  # None leaves it to the width
        self._frames = 0
        self._count: Timer | None = None
        self._counted: object = None

    def compose(self) -> ComposeResult:
        yield TitleBar(self.session)
        with Horizontal():
            yield Vertical(self.transcript, self.diagnostics, self.completions, self.status, self.composer)
            yield self.panels
        yield KeyBar(self.session)

    def on_mount(self) -> None:
        self._canvases = list(self.query(Canvas))
        self._clock = self.set_interval(FRAME, self.tick, pause=True)
        self.session.changed = self.redraw
        self._place_panels(self.app.size.width)

    def on_resize(self, event: events.Resize) -> None:
        self._place_panels(event.size.width)

    def _place_panels(self, width: int) -> None:
        self.panels.display = width >= _PANELS_FROM if self.wants_panels is None else self.wants_panels
        self.status.figures = not self.panels.display

    def on_screen_resume(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        session = self.session
        if not self.is_attached or not self.app.is_running:
            return
        self.app.theme = INKS[session.settings.theme].theme.name
        self._place_panels(self.app.size.width)
        self._clock.resume() if session.runner.jobs else self._clock.pause()
        self.composer.show_purpose(awaited(session, self.composer))
        for canvas in self._canvases:
            canvas.redraw()
        if (state := (session.conversation.head, session.settings, session.runner.jobs)) != self._counted:
            self._counted = state
            self.count_soon()

    def tick(self) -> None:
        """While the backend works: the text at every frame, the figures less often."""
        self.session.sync()
        self._frames += 1
        if self.is_current:
            self.transcript.redraw()
            if self._frames % 2 == 0:
                self.diagnostics.redraw()
            if self._frames % 5 == 1 or self.session.runner.progress:
                self.status.redraw()
                self.panels.redraw()

    def count_soon(self) -> None:
        async def count() -> None:
            self.composer.border_subtitle = await room(self.session, self.composer)

        if self._count:
            self._count.stop()
        self._count = self.set_timer(0.25, lambda: self.run_worker(count(), group="count", exclusive=True))

    def attempt(self, work: Callable[[], Awaitable[object] | object]) -> None:
        """Do something for the user without holding up the keys. A refusal becomes a passing message."""

        async def finish(rest: Awaitable[object]) -> None:
            with self._refusals():
                await rest

        with self._refusals():
            if isawaitable(rest := work()):
                self.run_worker(finish(rest))

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except (InputError, EngineError) as error:
            self.app.notify(visible(sentence(error)), severity="warning", markup=False)
        except Interrupted:
            self.tell("Stopped.")
        self.redraw()

    def tell(self, text: str) -> None:
        self.app.notify(visible(text), markup=False, timeout=3)

    def message(self, role: str | None = None) -> Entry:
        """What a command acts on: the selected message or the one of this role in its turn, or else the last."""
        path, selected = self.session.conversation.path, self.transcript.selected
        if selected in path:
            path = path[: path.index(selected) + 1 + (role == "assistant" and selected.role != role)]
        if found := next((entry for entry in reversed(path) if role in (None, entry.role)), None):
            return found
        raise InputError(f"there is no {'reply' if role == 'assistant' else 'message'} yet")

    def write(self, text: str | None = None, editing: Entry | None = None) -> None:
        """Turn to the input, with this text in it."""
        if text is not None:
            self.composer.put(text)
            self.composer.editing = editing
        self.transcript.selected = None
        self.composer.focus()
        self.redraw()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is self.composer:
            self.transcript.selected = None
        self.redraw()

    def submitted(self) -> None:
        """Enter was pressed in the input."""

    def dropped(self, text: str, paths: list[str]) -> None:
        """The input holds a text that names images."""
