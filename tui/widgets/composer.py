"""The input, where the user types."""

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
from tokenglass.engine.text.attachments import Attachment
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.parser import Markup, Part, spell
from tokenglass.tui.formatting import counted
from tokenglass.tui.paths import dropped_images

COMMAND_SYNTAX = re.compile(
    r"""
    /(?P<name> [a-z_-]* )  # no further slash or dot, so that a message may start with a path
    (?: \s+ (?P<argument> .* ) )?
    """,
    re.DOTALL | re.VERBOSE,
)
_LABEL = re.compile(r"⟦[^⟦⟧]*⟧")
_LEADING_LABELS = re.compile(rf"(?:{_LABEL.pattern}\s*)+")
_LABEL_TAIL_LENGTH = 8  # so many of a label's last characters tell what is left of one whose start was deleted
_MAX_EDITABLE_CHARACTERS = 4000
_MAX_EDITABLE_NEWLINES = 40
_MAX_TOOL_NAME = 40  # characters, in the border

_MESSAGE_PLACEHOLDER = "Write a message, or / for commands"
_YES_PLACEHOLDER = "y runs it · a always runs this tool · n, or a reason, refuses. Then Enter"
_RESULT_PLACEHOLDER = "Type or paste what the tool returned; /say writes to the model"


def is_command(text: str) -> bool:
    """Whether a text has the form of a slash command, be it a known one or not."""
    return COMMAND_SYNTAX.fullmatch(text) is not None


class Composer(TextArea):
    """A text area in which Enter sends, and the up and down keys go through what was sent before.

    What cannot be edited in it, an image or a large text, stands in it as a label such as ⟦1: pasted, 500 lines⟧.
    """

    BINDINGS = [Binding("ctrl+j,shift+enter,alt+enter", "newline")]

    def __init__(self, submit: Callable[[], None], attach_images: Callable[[str, list[str]], None]) -> None:
        """`submit` is called on Enter. It is not posted, so that it meets the text before any later key does.

        `attach_images` is given a pasted text that names images, and their paths.
        """
        super().__init__(placeholder=_MESSAGE_PLACEHOLDER, highlight_cursor_line=False)
        self.cursor_blink = False  # a blink is a repaint, and repaints cost decode speed
        self.editing: Entry | None = None  # the message of which this is a new version
        self.sent_texts: list[str] = []  # the input's history, oldest first
        self.attachments: list[Attachment] = []  # all that labels have stood for
        self._submit = submit
        self._attach_images = attach_images
        self._history_depth = 0  # how many texts back the user has gone
        self._unsent_text = ""  # what was typed before going there
        self._texts_by_label: dict[str, str] = {}
        self._images_by_label: dict[str, Image] = {}
        self._purpose = ""
        self._draft: str | None = None

    # The text

    def put(self, text: str) -> None:
        """Replace all of the input, and leave the cursor at its end."""
        self.text = self._fold_if_uneditable(text, "text")
        self.move_cursor(self.document.end)

    def replace_last(self, old: str, new: str) -> None:
        """Replace the last `old` in the input, as an edit of its own, so that Ctrl+Z brings it back."""
        index = self.text.rfind(old)
        if index < 0:
            return
        document = Document(self.text)
        start = document.get_location_from_index(index)
        end = document.get_location_from_index(index + len(old))
        self.history.checkpoint()
        self.replace(new, start, end)

    def accept(self) -> None:
        """Move the text into the history, and start afresh."""
        if not self.sent_texts or self.sent_texts[-1] != self.text:
            self.sent_texts.append(self.text)
        self.text = ""
        self._history_depth = 0
        self.editing = None

    def show_purpose(self, awaited_calls: list[ToolCall], *, needs_yes: bool) -> None:
        """Say in the border what Enter does, if that is anything but sending a new message."""
        needs_yes = needs_yes and not self.editing
        self._keep_draft_aside(needs_yes)
        purpose = ""
        if self.editing:
            purpose = "Editing: Enter makes a branch"
        elif awaited_calls:
            first_call, *later_calls = awaited_calls
            name = one_line(first_call.name, _MAX_TOOL_NAME)
            purpose = f"Run {name}?" if needs_yes else f"Result of {name}"
            if later_calls:
                purpose += f" · {len(later_calls)} more"
        if purpose != self._purpose:
            self._purpose = purpose
            self.border_title = Content(purpose) if purpose else None
            self.placeholder = _MESSAGE_PLACEHOLDER
            if awaited_calls:
                self.placeholder = _YES_PLACEHOLDER if needs_yes else _RESULT_PLACEHOLDER

    def _keep_draft_aside(self, needs_yes: bool) -> None:
        """What was typed before a call asked for a yes is no answer to it. It comes back after the answer."""
        if needs_yes and self._draft is None:
            self._draft = self.text
            self.text = ""
        elif not needs_yes and self._draft is not None and not self.editing:
            self.text = self._draft + self.text
            self.move_cursor(self.document.end)
            self._draft = None

    # Labels

    @property
    def expanded_text(self) -> str:
        """The input, with each folded text in the place of its label."""
        return _LABEL.sub(lambda match: self._texts_by_label.get(match[0], match[0]), self.text)

    @property
    def after_labels(self) -> str:
        """What follows the labels that the input starts with. It is empty if that starts with none."""
        labels = _LEADING_LABELS.match(self.text)
        return self.text[labels.end() :] if labels else ""

    def fold(self, text: str, name: str, tokens: int | None = None) -> str:
        """Keep a text until it is sent, and return a short label that stands for it."""
        number = len(self._texts_by_label) + 1
        length = counted(tokens, "token") if tokens else counted(len(text.splitlines()), "line")
        label = f"⟦{number}: {_without_label_brackets(one_line(name))}, {length}⟧"
        self._texts_by_label[label] = text
        return label

    def _fold_if_uneditable(self, text: str, name: str) -> str:
        """The text, or a label for it: a TextArea is slow on a large one, and sends controls to the terminal."""
        is_large = len(text) > _MAX_EDITABLE_CHARACTERS or text.count("\n") > _MAX_EDITABLE_NEWLINES
        if is_large or visible(text) != text:
            return self.fold(text, name)
        return text

    def _label_image(self, image: Image) -> str:
        """Keep an image until it is sent, and return its label. The same image gets the same label again."""
        known_labels = (label for label, known_image in self._images_by_label.items() if known_image == image)
        new_label = f"⟦image {len(self._images_by_label) + 1}: {_without_label_brackets(image.label)}⟧"
        label = next(known_labels, new_label)
        self._images_by_label[label] = image
        return label

    def text_for(self, parts: Sequence[Part]) -> str:
        """The input that would give a message of these parts, with a label for each image."""
        labelled = [Markup(f"{self._label_image(part)} ") if isinstance(part, Image) else part for part in parts]
        return spell(labelled)

    def user_message(self, text: str) -> Message:
        """A text as the user's message, with an image for each image's label. The space beside a label goes with it."""
        pieces = [text]
        if self._images_by_label:
            any_label = "|".join(map(re.escape, self._images_by_label))
            pieces = re.split(rf" ?({any_label})\s?", text)  # text and labels by turns
        parts: list[Part] = []
        for index, piece in enumerate(pieces):
            if index % 2 == 1:
                parts.append(self._images_by_label[piece])
            elif piece:
                parts.append(Text(piece))
        return Message("user", parts)

    def require_whole_labels(self) -> None:
        """Refuse an input that holds part of a label, which would go as plain text without what it stood for."""
        labels = [*self._images_by_label, *self._texts_by_label]
        outside_labels = re.sub("|".join(map(re.escape, labels)), "", self.text)
        for label in labels:
            head = label.partition(":")[0] + ":"
            tail = label[-_LABEL_TAIL_LENGTH:]
            if head in outside_labels or tail in outside_labels:
                raise InputError(f"the label {label} is no longer whole; Ctrl+Z mends it, or delete the rest of it")

    # Keys and pastes

    def action_newline(self) -> None:
        self._type("\n")

    def _type(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            event.stop().prevent_default()
            self._submit()

    async def _on_paste(self, event: events.Paste) -> None:
        event.stop().prevent_default()
        pasted = re.sub("\r\n?", "\n", event.text)
        text = self._fold_if_uneditable(pasted, "pasted")
        self._type(text)
        if not is_command(self.text):
            image_paths = dropped_images(text)
            if image_paths:
                self._attach_images(text, image_paths)

    # History

    @property
    def showing_history(self) -> bool:
        """Whether the input holds an earlier text that the user has not changed."""
        return self._history_depth > 0 and self.text == visible(self.sent_texts[-self._history_depth])

    def action_cursor_up(self, select: bool = False) -> None:
        """Move the cursor up, or from the top line, go back in the history."""
        if select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            super().action_cursor_up(select)
        elif self._history_depth < len(self.sent_texts):
            if self._history_depth == 0:
                self._unsent_text = self.expanded_text
            self._show_history(self._history_depth + 1)

    def action_cursor_down(self, select: bool = False) -> None:
        """Move the cursor down, or from the bottom line of an earlier text, go forward in the history."""
        if select or self._history_depth == 0 or not self.navigator.is_last_wrapped_line(self.cursor_location):
            super().action_cursor_down(select)
        else:
            self._show_history(self._history_depth - 1)

    def _show_history(self, depth: int) -> None:
        self._history_depth = depth
        self.put(self.sent_texts[-depth] if depth > 0 else self._unsent_text)


def _without_label_brackets(name: str) -> str:
    return re.sub("[⟦⟧]", "", name)
