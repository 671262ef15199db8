"""The main screen, which the actions work on."""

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
from tokenglass.tui.formatting import sentence
from tokenglass.tui.next_request import awaited_calls
from tokenglass.tui.runner import FRAME_SECONDS
from tokenglass.tui.session import Session
from tokenglass.tui.theme import SCHEMES
from tokenglass.tui.token_budget import budget_label
from tokenglass.tui.widgets.bars import KeyBar, StatusBar, TitleBar
from tokenglass.tui.widgets.canvas import Canvas
from tokenglass.tui.widgets.completions import Completions
from tokenglass.tui.widgets.composer import Composer
from tokenglass.tui.widgets.diagnostics import DiagnosticsPane
from tokenglass.tui.widgets.panels import Panels
from tokenglass.tui.widgets.sampling import SamplingBar
from tokenglass.tui.widgets.transcript import Transcript

_PANELS_FROM_WIDTH = 110
_FRAMES_PER_DIAGNOSTICS_REDRAW = 2
_BUDGET_DELAY_SECONDS = 0.25  # the input is counted once the typing has paused for this long
_TOAST_SECONDS = 3


class ChatScreen(Screen[None]):
    """Lays out the chat's widgets and tells them when to redraw. `routing.ChatWithCommands` adds the keys."""

    AUTO_FOCUS = "Composer"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.transcript = Transcript(session)
        self.completions = Completions(session)
        self.composer = Composer(self.submit_input, self.attach_images)
        self.panels = Panels(session)
        self.diagnostics = DiagnosticsPane(session)
        self.status = StatusBar(session, self.transcript)
        self.sampling = SamplingBar(session, self._type_into_input)
        self.wants_panels: bool | None = None  # None leaves it to the width
        self._frame_count = 0
        self._budget_timer: Timer | None = None
        self._budget_made_from: object = None

    def submit_input(self) -> None:
        """Act on Enter in the input."""
        raise NotImplementedError

    def attach_images(self, text: str, paths: list[str]) -> None:
        """Replace a text in the input with the images that it names."""
        raise NotImplementedError

    # Layout and drawing

    def compose(self) -> ComposeResult:
        yield TitleBar(self.session)
        with Horizontal():
            yield Vertical(
                self.transcript, self.diagnostics, self.completions, self.status, self.composer, self.sampling
            )
            yield self.panels
        yield KeyBar(self.session)

    def on_mount(self) -> None:
        self._canvases = list(self.query(Canvas))
        self._frame_timer = self.set_interval(FRAME_SECONDS, self._draw_frame, pause=True)
        self.session.on_change = self.redraw
        self._show_or_hide_panels(self.app.size.width)

    def on_resize(self, event: events.Resize) -> None:
        self._show_or_hide_panels(event.size.width)

    def on_screen_resume(self) -> None:
        self.redraw()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is self.composer:
            self.transcript.selected = None
        self.redraw()

    def _show_or_hide_panels(self, width: int) -> None:
        if self.wants_panels is None:
            self.panels.display = width >= _PANELS_FROM_WIDTH
        else:
            self.panels.display = self.wants_panels
        self.status.shows_figures = not self.panels.display

    def redraw(self) -> None:
        """Bring the whole screen up to date with the session, and run the frame timer while the backend is busy."""
        session = self.session
        if not self.is_attached or not self.app.is_running:
            return
        self.app.theme = SCHEMES[session.settings.theme].theme.name
        self._show_or_hide_panels(self.app.size.width)
        if session.runner.busy:
            self._frame_timer.resume()
        else:
            self._frame_timer.pause()
        self.composer.show_purpose(awaited_calls(session, self.composer), needs_yes=bool(session.call_awaiting_yes))
        for canvas in self._canvases:
            canvas.redraw()
        budget_inputs = (session.conversation.head, session.settings, session.runner.active_jobs)
        if budget_inputs != self._budget_made_from:
            self._budget_made_from = budget_inputs
            self.update_budget_soon()

    def _draw_frame(self) -> None:
        """Show what the backend has done since the last frame: the text and its counts, and the rest less often."""
        self.session.sync()
        self._frame_count += 1
        if not self.is_current:
            return
        self.transcript.redraw()
        self.status.redraw()
        self.panels.redraw_counts()
        if self._frame_count % _FRAMES_PER_DIAGNOSTICS_REDRAW == 0:
            self.diagnostics.redraw()

    def update_budget_soon(self) -> None:
        """Count the input's tokens after a short wait, which each further call starts again."""
        if self._budget_timer:
            self._budget_timer.stop()
        self._budget_timer = self.set_timer(_BUDGET_DELAY_SECONDS, self._start_budget_update)

    def _start_budget_update(self) -> None:
        self.run_worker(self._update_budget(), group="budget", exclusive=True)

    async def _update_budget(self) -> None:
        self.composer.border_subtitle = await budget_label(self.session, self.composer)

    # For the actions

    def attempt(self, action: Callable[[], Awaitable[object] | object]) -> None:
        """Run an action now, and whatever it leaves to await in the background, so that the keys are not held up."""

        async def finish(remainder: Awaitable[object]) -> None:
            with self._toasting_errors():
                await remainder

        with self._toasting_errors():
            outcome = action()
            if isawaitable(outcome):
                self.run_worker(finish(outcome))

    @contextmanager
    def _toasting_errors(self) -> Iterator[None]:
        """Show a refusal, a failure or a stop as a passing message. Then redraw, whatever the outcome."""
        try:
            yield
        except (InputError, EngineError) as error:
            self.app.notify(visible(sentence(error)), severity="warning", markup=False)
        except Interrupted:
            self.toast("Stopped.")
        self.redraw()

    def toast(self, text: str) -> None:
        """Show a passing message."""
        self.app.notify(visible(text), markup=False, timeout=_TOAST_SECONDS)

    def target_message(self, role: str | None = None) -> Entry:
        """The message that a command acts on: the selected one, or else the last. Raises InputError.

        With a `role`, it is the message of that role in the same turn, or else the nearest before it.
        """
        path = self.session.conversation.path
        selected = self.transcript.selected
        if selected in path:
            end = path.index(selected) + 1
            if role == "assistant" and selected.role != "assistant":  # its reply comes after it
                end += 1
            path = path[:end]
        for entry in reversed(path):
            if role is None or entry.role == role:
                return entry
        raise InputError("there is no reply yet" if role == "assistant" else "there is no message yet")

    def focus_input(self, text: str | None = None, editing: Entry | None = None) -> None:
        """Turn to the input. A `text` replaces what it holds, as a new version of `editing` if that is given."""
        if text is not None:
            self.composer.put(text)
            self.composer.editing = editing
        self.transcript.selected = None
        self.composer.focus()
        self.redraw()

    def _type_into_input(self, text: str) -> None:
        self.composer.insert(text, maintain_selection_offset=False)
        self.focus_input()

    def abandon_edit(self) -> None:
        """Turn to the input, and empty it if it holds a new version of a message. Any other text stays."""
        if self.composer.editing:
            self.focus_input("")
        else:
            self.focus_input()
