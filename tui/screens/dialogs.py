"""Small screens over the chat: a question, and a list that typing filters."""

from collections.abc import Awaitable, Sequence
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
from tokenglass.tui.lines import Line, hints, line, wrap
from tokenglass.tui.screens.page import Drawing
from tokenglass.tui.session import Session, sentence
from tokenglass.tui.theme import INKS

T = TypeVar("T")


class Field(Input):
    def __init__(self, value: str, placeholder: str = "") -> None:
        super().__init__(one_line(value), placeholder)
        self.cursor_blink = False

    def _on_paste(self, event: events.Paste) -> None:
        event.text = visible(event.text)  # Input's own handler runs next


class Dialog(ModalScreen[T]):
    BINDINGS = [Binding("escape,ctrl+c", "dismiss", priority=True)]
    AUTO_FOCUS = "Input"
    KEYS: tuple[tuple[str, str], ...] = ("Enter", "accept"), ("Esc", "back")
    heading = ""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.ink = session, INKS[session.settings.theme]

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = Content(one_line(self.heading))
            yield from self.body()
            yield Drawing(self.session, lambda width: [line(" ") + hints(self.ink, width - 1, *self.KEYS)])


class Question(Dialog[str]):
    def __init__(self, session: Session, heading: str, value: str = "", help: str = "") -> None:
        super().__init__(session)
        self.heading, self._value, self._help = heading, value, help

    def body(self) -> ComposeResult:
        yield Field(self._value)
        if self._help:
            yield Drawing(self.session, lambda width: wrap(width, (self._help, self.ink.muted)), "detail")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


class Picker(Dialog[T]):
    BINDINGS = [(key, f"go('cursor_{key}')") for key in ("up", "down")]
    BINDINGS += [(f"page{key}", f"go('page_{key}')") for key in ("up", "down")]
    KEYS: tuple[tuple[str, str], ...] = ("↑↓", "choose"), ("Enter", "open"), ("Esc", "back")
    placeholder = "Type to filter"

    def __init__(self, session: Session, words: str = "") -> None:
        super().__init__(session)
        self.field, self.options = Field(words, self.placeholder), OptionList(markup=False)
        self.options.can_focus = False
        self.detail = Drawing(session, self._detail, "detail")
        self.items: Sequence[T] = ()
        self.problem = ""

    async def find(self, words: str) -> Sequence[T]:
        raise NotImplementedError

    def label(self, item: T, width: int) -> Line:
        raise NotImplementedError

    def describe(self, item: T) -> str:
        return ""

    async def choose(self, item: T) -> None:
        self.dismiss(item)

    def body(self) -> ComposeResult:
        yield from (self.field, self.options, self.detail)

    @property
    def current(self) -> T | None:
        at = self.options.highlighted
        return self.items[at] if at is not None and at < len(self.items) else None

    def _detail(self, width: int) -> Sequence[Line]:
        item = self.current
        text = self.problem or ("Nothing found." if item is None else self.describe(item))
        style = self.ink.bad if self.problem else self.ink.muted
        return [line(("─" * width, self.ink.faint)), *wrap(width, (text, style))]

    async def update(self, keep_place: bool = False) -> None:
        at = self.options.highlighted or 0 if keep_place else 0
        try:
            self.items = await self.find(self.field.value.strip())
        except InputError as error:
            self.items, self.problem = (), sentence(error)
        width = self.options.size.width - 3
        rows = (line(" ") + self.label(item, width) for item in self.items)
        self.options.set_options([Text.assemble(*((s.text, s.style or "") for s in row)) for row in rows])
        self.options.highlighted = min(at, len(self.items) - 1) if self.items else None
        self.detail.redraw()

    def on_resize(self) -> None:
        self.call_after_refresh(self.update, True)

    async def on_input_changed(self, event: Input.Changed) -> None:
        self.problem = ""
        if event.value == self.field.value:  # otherwise a later change is on its way
            await self.update()

    def action_go(self, action: str) -> None:
        self.problem = ""
        getattr(self.options, f"action_{action}")()

    def on_option_list_option_highlighted(self) -> None:
        self.detail.redraw()

    def on_input_submitted(self) -> None:
        if (item := self.current) is not None:
            self.attempt(self.choose(item))

    on_option_list_option_selected = on_input_submitted

    def attempt(self, work: Awaitable[None]) -> None:
        """Do something to the list. A refusal shows under it."""

        async def guarded() -> None:
            self.problem = ""
            try:
                await work
            except InputError as error:
                self.problem = sentence(error)
            if self.is_current:
                await self.update(keep_place=True)

        self.run_worker(guarded())

    async def ask(self, heading: str, value: str = "", help: str = "") -> str | None:
        return await self.app.push_screen_wait(Question(self.session, heading, value, help))
