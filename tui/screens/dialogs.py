"""Small screens over the chat: a question, and a list that typing filters."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import TypeVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList

from tokenglass.configs import InputError, one_line, visible
from tokenglass.tui.formatting import sentence
from tokenglass.tui.lines import KeyHint, Line, divider, key_hints, line, wrap
from tokenglass.tui.screens.page import Drawing
from tokenglass.tui.session import Session
from tokenglass.tui.theme import SCHEMES

T = TypeVar("T")
_LIST_MARGINS = 3  # cells of a list's width that its labels do not get


class SafeInput(Input):
    """A one-line input in which neither the first value nor a paste can hold control characters."""

    def __init__(self, value: str, placeholder: str = "") -> None:
        super().__init__(one_line(value), placeholder)
        self.cursor_blink = False

    def _on_paste(self, event: events.Paste) -> None:
        event.text = visible(event.text)  # Input's own handler runs next


class Dialog(ModalScreen[T]):
    """A box with a heading, the subclass's `body`, and a row of keys. Esc dismisses it with None."""

    BINDINGS = [Binding("escape,ctrl+c", "dismiss", priority=True)]
    AUTO_FOCUS = "Input"
    KEY_HINTS: Sequence[KeyHint] = [("Enter", "accept"), ("Esc", "back")]
    MORE_KEY_HINTS: Sequence[KeyHint] = ()  # for a second row
    heading = ""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.colours = SCHEMES[session.settings.theme]

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = Content(one_line(self.heading))
            yield from self.body()
            for hints in (self.KEY_HINTS, self.MORE_KEY_HINTS):
                if hints:
                    yield Drawing(self.session, partial(self._key_rows, hints))

    def _key_rows(self, hints: Sequence[KeyHint], width: int) -> list[Line]:
        return [key_hints(hints, width - 1, self.colours)]


class QuestionDialog(Dialog[str]):
    """Asks for one line of text."""

    def __init__(self, session: Session, heading: str, value: str, help: str) -> None:
        super().__init__(session)
        self.heading = heading
        self._first_value = value
        self._help = help

    def body(self) -> ComposeResult:
        yield SafeInput(self._first_value)
        if self._help:
            yield Drawing(self.session, self._help_rows, classes="detail")

    def _help_rows(self, width: int) -> Sequence[Line]:
        return wrap(width, (self._help, self.colours.muted))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


class Picker(Dialog[T]):
    """A search field over a list of items, with a description of the highlighted one under it.

    A subclass says how to `find` items and how to `label` one. The focus stays in the field.
    """

    BINDINGS = [
        Binding("up", "in_list('cursor_up')"),
        Binding("down", "in_list('cursor_down')"),
        Binding("pageup", "in_list('page_up')"),
        Binding("pagedown", "in_list('page_down')"),
    ]
    PLACEHOLDER = "Type to filter"

    def __init__(self, session: Session, query: str = "") -> None:
        super().__init__(session)
        self.field = SafeInput(query, self.PLACEHOLDER)
        self._option_list = OptionList(markup=False)
        self._option_list.can_focus = False
        self._detail = Drawing(session, self._detail_rows, classes="detail")
        self.items: Sequence[T] = ()
        self._problem = ""  # shown instead of the description

    async def find(self, query: str) -> Sequence[T]:
        """The items that match what is in the field. May raise InputError."""
        raise NotImplementedError

    def label(self, item: T, width: int) -> Line:
        """An item's row in the list."""
        raise NotImplementedError

    def describe(self, item: T) -> str:
        """What to say under the list while an item is highlighted."""
        raise NotImplementedError

    async def choose(self, item: T) -> None:
        """Act on Enter or a click."""
        self.dismiss(item)

    @property
    def current(self) -> T | None:
        """The highlighted item."""
        index = self._option_list.highlighted
        if index is None or index >= len(self.items):
            return None
        return self.items[index]

    def attempt(self, work: Awaitable[None]) -> None:
        """Do something in the background, and then list the items again. A refusal shows under the list."""

        async def work_and_relist() -> None:
            self._problem = ""
            try:
                await work
            except InputError as error:
                self._problem = sentence(error)
            if self.is_current:
                await self.list_items(keep_highlight=True)

        self.run_worker(work_and_relist())

    async def ask(self, heading: str, value: str = "", help: str = "") -> str | None:
        """Ask for a line of text in a dialog over this one. None if the user backs out."""
        return await self.app.push_screen_wait(QuestionDialog(self.session, heading, value, help))

    def body(self) -> ComposeResult:
        yield self.field
        yield self._option_list
        yield self._detail

    def _detail_rows(self, width: int) -> Sequence[Line]:
        """The problem if there is one, or else the description of the highlighted item."""
        colours = self.colours
        item = self.current
        if self._problem:
            detail = (self._problem, colours.bad)
        elif item is None:
            detail = ("Nothing found.", colours.muted)
        else:
            detail = (self.describe(item), colours.muted)
        return [divider(width, colours), *wrap(width, detail)]

    async def list_items(self, *, keep_highlight: bool = False) -> None:
        """Fill the list with what the field finds, and highlight the first row, or the same row as before."""
        option_list = self._option_list
        highlighted = 0
        if keep_highlight:
            highlighted = option_list.highlighted or 0
        try:
            self.items = await self.find(self.field.value.strip())
        except InputError as error:
            self.items = ()
            self._problem = sentence(error)
        width = option_list.size.width - _LIST_MARGINS
        option_list.set_options([_as_text(line(" ") + self.label(item, width)) for item in self.items])
        option_list.highlighted = min(highlighted, len(self.items) - 1) if self.items else None
        self._detail.redraw()

    def on_resize(self) -> None:
        self.call_after_refresh(self.list_items, keep_highlight=True)

    async def on_input_changed(self, event: Input.Changed) -> None:
        self._problem = ""
        if event.value == self.field.value:  # otherwise a later change is on its way
            await self.list_items()

    def action_in_list(self, action: str) -> None:
        """Pass an action on to the list, which gets no keys of its own."""
        self._problem = ""
        getattr(self._option_list, f"action_{action}")()

    def on_option_list_option_highlighted(self) -> None:
        self._detail.redraw()

    def on_input_submitted(self) -> None:
        self._choose_current()

    def on_option_list_option_selected(self) -> None:
        self._choose_current()

    def _choose_current(self) -> None:
        item = self.current
        if item is not None:
            self.attempt(self.choose(item))


def _as_text(row: Line) -> Text:
    return Text.assemble(*[(segment.text, segment.style or "") for segment in row])
