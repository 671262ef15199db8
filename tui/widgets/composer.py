"""Where the user types: history, folded pastes and the keys that send."""

import re
from collections.abc import Callable, Sequence

from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.widgets import TextArea
from textual.widgets.text_area import Document

from tokenglass.configs import InputError, one_line, visible
from tokenglass.engine import Image, Message, Text
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import Markup, Part, spell
from tokenglass.tui.lines import counted
from tokenglass.tui.paths import dropped

COMMAND = re.compile(r"/([a-z_-]*)(?:\s+(.*))?", re.DOTALL)  # so a message may start with a path
_WRITE, _ANSWER = "Write a message, or / for commands", "Type or paste what the tool returned; /say writes to the model"
_LARGE_CHARACTERS, _LARGE_LINES = 4000, 40


class Composer(TextArea):
    BINDINGS = [Binding("ctrl+j,shift+enter,alt+enter", "newline")]

    def __init__(self, submit: Callable[[], None], drop: Callable[[str, list[str]], None]) -> None:
        """`submit` is called, not posted, so that it meets the text before any key typed after Enter does.

        `drop` is given a pasted text that names images, and their paths.
        """
        super().__init__(placeholder=_WRITE, highlight_cursor_line=False)
        self._submit, self._drop = submit, drop
        self.cursor_blink = False  # a blink is a repaint, and repaints cost decode speed
        self.editing: Entry | None = None  # the message of which this is a new version
        self.sent: list[str] = []
        self._back, self._draft = 0, ""  # how far back in the history, and what was typed before going there
        self._folded: dict[str, str] = {}
        self._images: dict[str, Image] = {}
        self._purpose = ""

    @property
    def message(self) -> str:
        """The text, with what its labels stand for."""
        return re.sub(r"⟦[^⟦⟧]*⟧", lambda label: self._folded.get(label[0], label[0]), self.text)

    @property
    def browsing(self) -> bool:
        return self._back > 0 and self.text == visible(self.sent[-self._back])

    def show_purpose(self, calls: list[ToolCall]) -> None:
        """Say what Enter does. `calls` are those that wait for a result."""
        title = (
            f"Result of {one_line(calls[0].name, 40)}" + f" · {len(calls) - 1} more" * (len(calls) > 1) if calls else ""
        )
        title = "Editing: Enter makes a branch" if self.editing else title
        if title != self._purpose:
            self._purpose, self.border_title = title, Content(title) if title else None
            self.placeholder = _ANSWER if calls else _WRITE

    def fold(self, text: str, name: str) -> str:
        """A short label that stands for a text until it is sent."""
        name = re.sub("[⟦⟧]", "", one_line(name))
        label = f"⟦{len(self._folded) + 1}: {name}, {counted(len(text.splitlines()), 'line')}⟧"
        self._folded[label] = text
        return label

    def label(self, image: Image) -> str:
        """It stands for an image until that is sent."""
        known = (label for label, each in self._images.items() if each == image)
        label = next(known, f"⟦image {len(self._images) + 1}: {re.sub('[⟦⟧]', '', image.label)}⟧")
        self._images[label] = image
        return label

    def require_whole_labels(self) -> None:
        """What is left of a label would go as plain text, without what it stood for."""
        labels = [*self._images, *self._folded]
        rest = re.sub("|".join(map(re.escape, labels)), "", self.text)
        if cut := next((each for each in labels if each.partition(":")[0] + ":" in rest or each[-8:] in rest), None):
            raise InputError(f"the label {cut} is no longer whole; Ctrl+Z mends it, or delete the rest of it")

    def asking(self, text: str) -> Message:
        """The user's message, with an image for each of their labels. The space beside a label goes with it."""
        parts: list[Part] = []
        for at, piece in enumerate(re.split(f" ?({'|'.join(map(re.escape, self._images)) or '(?!)'})\\s?", text)):
            parts += [self._images[piece]] if at % 2 else [Text(piece)] * bool(piece)
        return Message("user", parts)

    def spelt(self, parts: Sequence[Part]) -> str:
        """What gives these parts again."""
        return spell([Markup(f"{self.label(part)} ") if isinstance(part, Image) else part for part in parts])

    def _typable(self, text: str, name: str) -> str:
        """The editor is slow on a large text, and would send control characters straight to the terminal."""
        large = len(text) > _LARGE_CHARACTERS or text.count("\n") > _LARGE_LINES
        return self.fold(text, name) if large or visible(text) != text else text

    def put(self, text: str) -> None:
        self.text = self._typable(text, "text")
        self.move_cursor(self.document.end)

    def action_newline(self) -> None:
        self.replace("\n", *self.selection, maintain_selection_offset=False)

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            event.stop().prevent_default()
            self._submit()

    async def _on_paste(self, event: events.Paste) -> None:
        event.stop().prevent_default()
        text = self._typable(re.sub("\r\n?", "\n", event.text), "pasted")
        self.replace(text, *self.selection, maintain_selection_offset=False)
        if not COMMAND.fullmatch(self.text) and (paths := dropped(text)):
            self._drop(text, paths)

    def swap(self, old: str, new: str) -> None:
        """As an edit of its own, so that Ctrl+Z brings the old text back."""
        if (at := self.text.rfind(old)) >= 0:
            whole = Document(self.text)
            self.history.checkpoint()
            self.replace(new, whole.get_location_from_index(at), whole.get_location_from_index(at + len(old)))

    def accept(self) -> None:
        """The text was taken: remember it and start afresh."""
        if self.sent[-1:] != [self.text]:
            self.sent.append(self.text)
        self.text, self._back, self.editing = "", 0, None

    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            super().action_cursor_up(select)
        elif self._back < len(self.sent):
            self._draft = self._draft if self._back else self.message
            self._recall(1)

    def action_cursor_down(self, select: bool = False) -> None:
        if select or not self._back or not self.navigator.is_last_wrapped_line(self.cursor_location):
            super().action_cursor_down(select)
        else:
            self._recall(-1)

    def _recall(self, step: int) -> None:
        self._back += step
        self.put(self.sent[-self._back] if self._back else self._draft)
