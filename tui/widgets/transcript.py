"""The conversation. Its place is a message and a line in it, so only the messages in view are ever laid out."""

from functools import lru_cache
from typing import Any

from textual import events

from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.lines import Line, counted, line
from tokenglass.tui.message_lines import Look, MessageLines, note_lines
from tokenglass.tui.session import Note, Session
from tokenglass.tui.welcome import welcome
from tokenglass.tui.widgets.canvas import Canvas

Block = Entry | Note
_INDENT = line("  ")


class Transcript(Canvas, can_focus=True):
    BINDINGS = [("up,k", "select(-1)"), ("down,j", "select(1)"), ("shift+up,K", "move(-1)")]
    BINDINGS += [("shift+down,J", "move(1)"), ("home,g", "select(-1000000)"), ("end,G", "select(1000000)")]
    FOCUS_ON_CLICK = False

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.raw = False
        self.unfolded: set[str] = set()
        self.selected: Entry | None = None
        self.place: tuple[Block, int] | None = None  # what the top row shows; None follows the end
        self._blocks: list[Block] = []
        self._shown: list[tuple[Block, int]] = []  # the place of each row
        self._outside: tuple[Entry, int] | None = None  # the first message in the context, and how many are not
        self._seen: dict[str, dict[str, Any]] = {}
        self._message = lru_cache(128)(MessageLines)

    def _gather(self) -> None:
        path, notes = self.session.conversation.path, dict[str | None, list[Block]]()
        for note in self.session.notes:
            notes.setdefault(note.after, []).append(note)
        self._blocks = [*notes.get(None, ()), *(block for e in path for block in (e, *notes.get(e.id, ())))]
        self._seen = {each["digest"]: each for entry in path for each in entry.details.get("images", ())}
        dropped = next((e.details["dropped_messages"] for e in reversed(path) if "dropped_messages" in e.details), 0)
        sent = self.session.conversation.sent(path[-1].id) if dropped else []
        self._outside = (sent[dropped][0], dropped) if 0 < dropped < len(sent) else None
        if self.place and self.place[0] not in self._blocks:
            self.place = None
        if self.selected and self.selected not in path:
            self.selected = path[-1] if path else None

    def _rows(self, block: Block) -> list[Line]:
        width, ink = self.size.width - 3, self.ink
        if isinstance(block, Note):
            return [(), *note_lines(block.text, block.error, width, ink)]
        versions = self.session.conversation.siblings(block)
        version = versions.index(block) + 1, len(versions)
        seen = tuple(self._seen[image.digest] for image in block.images if image.digest in self._seen)
        look = Look(self.raw, block.id in self.unfolded, block is self.session.live, version, seen)
        rows = self._message(block, width, ink).rows(look)
        if self._outside and block is self._outside[0]:
            label = f" ↑ {counted(self._outside[1], 'message')} outside the context "
            return [(), line((label.center(width, "┄"), ink.warn)), (), *rows]
        return [(), *rows]

    def _walk(self, index: int, offset: int) -> tuple[int, int]:
        """The block and line that lie `offset` lines from the start of a block."""
        while offset < 0 and index > 0:
            index -= 1
            offset += len(self._rows(self._blocks[index]))
        while index < len(self._blocks) - 1 and offset >= (length := len(self._rows(self._blocks[index]))):
            index, offset = index + 1, offset - length
        return index, max(0, offset)

    def _top(self) -> tuple[int, int]:
        return self._walk(self._blocks.index(self.place[0]), self.place[1]) if self.place else self._end()

    def _end(self) -> tuple[int, int]:
        return self._walk(len(self._blocks), -self.size.height)

    def draw(self, width: int, height: int) -> list[Line]:
        self._gather()
        rows: list[Line] = []
        self._shown = []
        first, offset = self._top()
        for block in self._blocks[first : first + height]:
            edge = line(("▌ ", self.ink.accent)) if block is self.selected else _INDENT
            for number, row in enumerate(self._rows(block)[offset : offset + height - len(rows)], offset):
                rows.append((edge if number else _INDENT) + row)
                self._shown.append((block, number))
            offset = 0
            if len(rows) >= height:
                break
        if not self.session.conversation.entries:
            return [*welcome(width, height - len(rows) - 1, self.ink), *rows]
        return rows

    def _go(self, index: int, offset: int) -> None:
        top = self._walk(index, offset)
        self.place = None if top >= self._end() else (self._blocks[top[0]], top[1])
        self.session.changed()

    def action_move(self, lines: int) -> None:
        self._gather()
        index, offset = self._top()
        self._go(index, offset + lines)

    def follow(self) -> None:
        self.place = None
        self.session.changed()

    def select(self, entry: Entry) -> None:
        """Mark a message, and bring its start into view."""
        self.selected = entry
        self.redraw()
        if (entry, 1) in self._shown[:-2]:
            self.session.changed()
        else:
            self._go(self._blocks.index(entry), 0)

    def action_select(self, step: int) -> None:
        if path := self.session.conversation.path:
            at = path.index(self.selected) if self.selected in path else len(path) - 1
            if at == len(path) - 1 and step > 0:
                self.follow()
            else:
                self.select(path[max(0, min(len(path) - 1, at + step))])

    def on_focus(self) -> None:
        in_view = [block for block, _ in self._shown if isinstance(block, Entry)]
        self.selected = self.selected or (in_view[-1] if in_view else None)
        self.session.changed()

    def on_click(self, event: events.Click) -> None:
        """A single click may only be meant to raise the window, and the typing after it must not run commands."""
        if event.chain > 1 and event.y < len(self._shown) and isinstance(block := self._shown[event.y][0], Entry):
            self.selected = block
            self.focus()
            self.session.changed()

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-3)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(3)
