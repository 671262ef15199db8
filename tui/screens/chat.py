"""The main screen: it lays the widgets out, routes keys to commands and tells the widgets when to redraw."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import isawaitable

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import Screen
from textual.timer import Timer

from tokenglass.configs.display import visible
from tokenglass.configs.errors import EngineError, InputError
from tokenglass.engine.conversations import Entry
from tokenglass.engine.process import Interrupted
from tokenglass.tui import commands
from tokenglass.tui.actions.messages import submit
from tokenglass.tui.room import room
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
    BINDINGS = [
        Binding("escape", "escape", priority=True),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("tab,shift+tab", "tab"),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("up", "choose(-1)", priority=True),
        Binding("down", "choose(1)", priority=True),
        Binding("enter,i", "escape_messages"),
        *(Binding(c.key, f"command('{c.name}')", priority=True) for c in commands.TABLE if c.key),
        *(Binding(c.letter, f"message_command('{c.name}')") for c in commands.TABLE if c.letter),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.transcript, self.completions = Transcript(session), Completions(session)
        self.composer = Composer(self._submitted)
        self.panels, self.diagnostics, self.status = Panels(session), Diagnostics(session), StatusBar(session)
        self.wants_panels: bool | None = None  # None leaves it to the width
        self._frames, self._completed = 0, ""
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
        for canvas in self._canvases:
            canvas.redraw()
        if (state := (session.conversation.head, session.settings, session.runner.jobs)) != self._counted:
            self._counted = state
            self._count_soon()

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

    def _count_soon(self) -> None:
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
        self.composer.border_title = Content("Editing: Enter makes a branch") if self.composer.editing else None
        self.transcript.selected = None
        self.composer.focus()
        self.redraw()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is self.composer:
            self.transcript.selected = None
        self.redraw()

    def on_text_area_changed(self) -> None:
        self._completed = self.composer.text
        self.completions.offer([] if self.composer.browsing else commands.complete(self.composer.text, self.session))
        self._count_soon()

    def _submitted(self) -> None:
        if self.composer.text != self._completed:
            self.on_text_area_changed()
        text, offered = self.composer.message, self.completions
        if offered.options and (offered.moved or len(offered.options) == 1 or not commands.named(text)):
            text = offered.options[offered.index].text
            if commands.is_partial(text):
                return self.composer.put(text)
        if commands.is_command(text):
            self.attempt(partial(commands.execute, self, text))
        elif text.strip():
            self.attempt(partial(submit, self, text[1:] if text.startswith("//") else text))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "choose":
            return bool(self.completions.options) and self.composer.has_focus
        return self.transcript.has_focus if action in ("message_command", "escape_messages") else True

    def action_command(self, name: str) -> None:
        self.attempt(partial(commands.BY_NAME[name].run, self, ""))

    action_message_command = action_command

    def action_choose(self, step: int) -> None:
        self.completions.step(step)

    def action_page(self, step: int) -> None:
        self.transcript.action_move(step * max(1, self.transcript.size.height - 2))

    def action_tab(self) -> None:
        if self.transcript.has_focus:
            self.write()
        elif self.completions.options:
            self.composer.put(self.completions.options[self.completions.index].text)
        elif self.session.conversation.entries:
            self.transcript.focus()

    def action_escape_messages(self) -> None:
        self.write()

    def action_escape(self) -> None:
        if self.completions.options:
            self.completions.offer([])
        elif self.session.runner.jobs:
            self.session.runner.stop()
        else:
            self.write("" if self.composer.editing else None)
            self.transcript.follow()

    def action_interrupt(self) -> None:
        if self.session.runner.jobs:
            self.session.runner.stop()
        elif self.composer.selected_text:
            self.composer.action_copy()
        elif self.composer.text:
            self.composer.accept()
            self.write()
        else:
            self.tell("Ctrl+Q quits.")
