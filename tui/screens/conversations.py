"""The saved conversations."""

import time

from textual.binding import Binding

from tokenglass.diagnostics.traces.deleting import delete_conversation
from tokenglass.engine.conversations.store import Summary
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.tui.lines import Line, counted, line, spread
from tokenglass.tui.screens.dialogs import Picker


class Conversations(Picker[Summary]):
    BINDINGS = [Binding("ctrl+r,f2", "rename"), Binding("ctrl+d", "delete", priority=True)]
    KEYS = ("↑↓", "choose"), ("Enter", "resume"), ("Ctrl+R", "rename"), ("Ctrl+D", "delete"), ("Esc", "back")
    heading = "Conversations"
    placeholder = "Search titles and messages"

    async def find(self, words: str) -> list[Summary]:
        return await self.session.archive.call(lambda store: store.search(words))

    def label(self, item: Summary, width: int) -> Line:
        mark = "● " if item.id == self.session.conversation.id else "  "
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.updated))
        facts = line((f"{counted(item.messages, 'message')}  {when}", self.ink.muted))
        return spread(line((mark, self.ink.accent), item.title), facts, width)

    def describe(self, item: Summary) -> str:
        return f"{item.id}  {item.model or ''}" if not item.snippet else item.snippet

    def action_rename(self) -> None:
        if item := self.current:
            self.attempt(self._rename(item))

    def action_delete(self) -> None:
        if item := self.current:
            self.attempt(self._delete(item))

    async def _rename(self, item: Summary) -> None:
        if title := await self.ask("Rename", item.title):
            await self.session.archive.call(lambda store: store.rename(item.id, title))
            if item.id == self.session.conversation.id:
                self.session.conversation.title = title

    async def _delete(self, item: Summary) -> None:
        warning = f"Type y to delete “{item.title}”, its {counted(item.messages, 'message')} and their traces for good."
        if (await self.ask("Delete?", help=warning) or "").lower() in ("y", "yes"):
            await self.session.archive.call(lambda store: delete_conversation(store, item.id))
            if item.id == self.session.conversation.id:
                await self.session.open(Conversation())
