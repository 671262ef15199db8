"""The conversation on the screen."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

from textual import events
from textual.binding import Binding

from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.text.calls import ToolCall
from tokenglass.tui.formatting import counted
from tokenglass.tui.lines import BLANK, Line, line
from tokenglass.tui.message_lines import DisplayState, MessageLines, awaiting_yes_lines, note_lines, version_label
from tokenglass.tui.ranges import clamp
from tokenglass.tui.session import Note, Session
from tokenglass.tui.welcome import welcome
from tokenglass.tui.widgets.canvas import Canvas

Block = Entry | Note | ToolCall
BlockRow = tuple[Block, int]  # a block, and one of its rows

_INDENT = line("  ")
_MARGINS = 3  # the indent, and one cell on the right
_HEADING_ROW = 1  # every block starts with a blank row
_ROWS_UNDER_SELECTED_HEADING = 2  # with fewer in view, selecting a message scrolls
_WHEEL_ROWS = 3
_TO_THE_END = 1_000_000  # more messages than a conversation has


class Transcript(Canvas, can_focus=True):
    """The messages and notes, as a list of blocks.

    Its scroll position is a block and a row in it, not a count of rows from the top, so only the blocks in view are
    ever laid out.
    """

    BINDINGS = [
        Binding("up,k", "move_selection(-1)"),
        Binding("down,j", "move_selection(1)"),
        Binding("home,g", f"move_selection(-{_TO_THE_END})"),
        Binding("end,G", f"move_selection({_TO_THE_END})"),
        Binding("shift+up,K", "scroll_rows(-1)"),
        Binding("shift+down,J", "scroll_rows(1)"),
    ]
    FOCUS_ON_CLICK = False

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.raw = False
        self.unfolded_ids: set[str] = set()
        self.selected: Entry | None = None
        self._held_top: BlockRow | None = None  # what the top row shows; None follows the conversation's end
        self._rows_in_view: list[BlockRow] = []
        self._message_lines = lru_cache(128)(MessageLines)
        # `_read_conversation` keeps these up to date.
        self._blocks: list[Block] = []
        self._seen_images: dict[str, dict[str, Any]] = {}  # by digest: how the model took each image
        self._repeating_notices: set[Entry] = set()
        self._dropped_count = 0  # the oldest messages, which no longer fit the context
        self._first_in_context: Entry | None = None  # the message after those, if there are any

    @property
    def is_scrolled_up(self) -> bool:
        return self._held_top is not None

    # Drawing

    def draw(self, width: int, height: int) -> list[Line]:
        """The rows in view, with a bar beside the selected message. An empty conversation gets a welcome."""
        self._read_conversation()
        rows: list[Line] = []
        self._rows_in_view = []
        first_block, first_row = self._top_position()
        for block in self._blocks[first_block : first_block + height]:
            edge = line(("▌ ", self.colours.accent)) if block is self.selected else _INDENT
            rows_left = height - len(rows)
            block_rows = self._block_rows(block)[first_row : first_row + rows_left]
            for row_number, row in enumerate(block_rows, start=first_row):
                margin = edge if row_number >= _HEADING_ROW else _INDENT
                rows.append(margin + row)
                self._rows_in_view.append((block, row_number))
            first_row = 0
            if len(rows) >= height:
                break
        if not self.session.conversation.entries:
            return welcome(width, height - len(rows) - 1, self.colours) + rows
        return rows

    def _read_conversation(self) -> None:
        """List the blocks anew, and let go of a scroll position or a selection that is no longer among them."""
        path = self.session.conversation.path
        self._blocks = _interleave(path, self.session.notes)
        call = self.session.call_awaiting_yes
        if call:  # last and whole, so that a yes is never given to a call that is folded or has scrolled away
            self._blocks.append(call)
        self._seen_images = {}
        for entry in path:
            for seen in entry.details.get("images", ()):
                self._seen_images[seen["digest"]] = seen
        self._repeating_notices = _repeating_notices(path)
        self._find_context_start(path)
        if self._held_top:
            top_block, _ = self._held_top
            if top_block not in self._blocks:
                self._held_top = None
        if self.selected and self.selected not in path:
            self.selected = path[-1] if path else None

    def _find_context_start(self, path: list[Entry]) -> None:
        """Find where the context began for the latest reply, if older messages had to be left out of it."""
        self._dropped_count = 0
        self._first_in_context = None
        for entry in reversed(path):
            if "dropped_messages" in entry.details:
                self._dropped_count = entry.details["dropped_messages"]
                break
        if self._dropped_count:
            sent = self.session.conversation.sent(path[-1].id)  # the entries of each message that the model is sent
            if self._dropped_count < len(sent):
                self._first_in_context = sent[self._dropped_count][0]

    def _block_rows(self, block: Block) -> list[Line]:
        """All the rows of a message or a note, after a blank one."""
        width = self.size.width - _MARGINS
        colours = self.colours
        if isinstance(block, Note):
            return [BLANK, *note_lines(block.text, width, colours, error=block.error)]
        if isinstance(block, ToolCall):
            return [BLANK, *awaiting_yes_lines(block, width, colours)]
        rows = self._message_lines(block, width, colours).rows(self._display_state(block))
        if block is self._first_in_context:
            label = f" ↑ {counted(self._dropped_count, 'message')} outside the context "
            return [BLANK, line((label.center(width, "┄"), colours.warn)), BLANK, *rows]
        return [BLANK, *rows]

    def _display_state(self, entry: Entry) -> DisplayState:
        """What a message's rows depend on, besides the message."""
        versions = self.session.conversation.siblings(entry)
        seen = self._seen_images
        return DisplayState(
            raw=self.raw,
            unfolded=entry.id in self.unfolded_ids,
            live=entry is self.session.live_reply,
            version=versions.index(entry) + 1,
            version_count=len(versions),
            version_label=version_label(entry, versions),
            seen_images=tuple(seen[image.digest] for image in entry.images if image.digest in seen),
            repeats_notices=entry in self._repeating_notices,
        )

    # Scrolling. A position is the index of a block, and a row in that block.

    def _position(self, index: int, offset: int) -> tuple[int, int]:
        """The position that lies `offset` rows after the start of a block, or before it if that is negative."""
        while offset < 0 and index > 0:
            index -= 1
            offset += len(self._block_rows(self._blocks[index]))
        while index < len(self._blocks) - 1:
            block_height = len(self._block_rows(self._blocks[index]))
            if offset < block_height:
                break
            index += 1
            offset -= block_height
        return index, max(0, offset)

    def _top_position(self) -> tuple[int, int]:
        if not self._held_top:
            return self._top_position_at_end()
        block, row = self._held_top
        return self._position(self._blocks.index(block), row)

    def _top_position_at_end(self) -> tuple[int, int]:
        """The position of the top row when the conversation's last row is at the bottom."""
        return self._position(len(self._blocks), -self.size.height)

    def _scroll_to_position(self, index: int, offset: int) -> None:
        """Hold this position at the top. If the end is then in view, follow the end instead."""
        index, row = self._position(index, offset)
        if (index, row) >= self._top_position_at_end():
            self._held_top = None
        else:
            self._held_top = (self._blocks[index], row)
        self.session.on_change()

    def follow(self) -> None:
        """Go to the end of the conversation, and stay there as it grows."""
        self._held_top = None
        self.session.on_change()

    def action_scroll_rows(self, count: int) -> None:
        self._read_conversation()
        index, row = self._top_position()
        self._scroll_to_position(index, row + count)

    def on_mouse_scroll_up(self) -> None:
        self.action_scroll_rows(-_WHEEL_ROWS)

    def on_mouse_scroll_down(self) -> None:
        self.action_scroll_rows(_WHEEL_ROWS)

    # Selecting

    def select(self, entry: Entry) -> None:
        """Mark a message, and bring its start into view."""
        self.selected = entry
        self.redraw()
        if (entry, _HEADING_ROW) in self._rows_in_view[:-_ROWS_UNDER_SELECTED_HEADING]:
            self.session.on_change()
        else:
            self._scroll_to_position(self._blocks.index(entry), offset=0)

    def action_move_selection(self, step: int) -> None:
        """Select another message. Going down from the last one scrolls to its end."""
        path = self.session.conversation.path
        if not path:
            return
        last = len(path) - 1
        index = path.index(self.selected) if self.selected in path else last
        if index == last and step > 0:
            self.follow()
        else:
            self.select(path[clamp(index + step, 0, last)])

    def on_focus(self) -> None:
        """Select the last message in view, unless one is selected."""
        entries_in_view = [block for block, _ in self._rows_in_view if isinstance(block, Entry)]
        if not self.selected and entries_in_view:
            self.selected = entries_in_view[-1]
        self.session.on_change()

    def on_click(self, event: events.Click) -> None:
        """Select the message under a double click.

        A single click may only be meant to raise the window, and the typing after it must not run commands.
        """
        if event.chain < 2 or event.y >= len(self._rows_in_view):
            return
        block, _ = self._rows_in_view[event.y]
        if isinstance(block, Entry):
            self.selected = block
            self.focus()
            self.session.on_change()


def _repeating_notices(path: list[Entry]) -> set[Entry]:
    """The replies that have the same notices as the reply before them."""
    replies = [entry for entry in path if entry.role == "assistant"]
    return {
        reply
        for earlier, reply in pairwise(replies)
        if reply.details.get("notices") and reply.details["notices"] == earlier.details.get("notices")
    }


def _interleave(path: list[Entry], notes: list[Note]) -> list[Block]:
    """The messages, each followed by its notes. The notes from before the first message come first."""
    notes_after: dict[str | None, list[Note]] = {}
    for note in notes:
        notes_after.setdefault(note.after, []).append(note)
    blocks: list[Block] = list(notes_after.get(None, ()))
    for entry in path:
        blocks.append(entry)
        blocks += notes_after.get(entry.id, ())
    return blocks
