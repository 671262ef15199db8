"""Searching, renaming and deleting the saved conversations."""

import time

from textual.binding import Binding

from tokenglass.diagnostics.traces.deletion import delete_conversation
from tokenglass.engine.conversations.store import Summary
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.tui.formatting import counted
from tokenglass.tui.lines import Line, line, spread
from tokenglass.tui.screens.dialogs import Picker


class ConversationPicker(Picker[Summary]):
    BINDINGS = [Binding("ctrl+r,f2", "rename"), Binding("ctrl+d", "delete", priority=True)]
    KEY_HINTS = [("↑↓", "choose"), ("Enter", "resume"), ("Ctrl+R", "rename"), ("Ctrl+D", "delete"), ("Esc", "back")]
    PLACEHOLDER = "Search titles and messages"
    heading = "Conversations"

    async def find(self, query: str) -> list[Summary]:
        return await self.session.store.call(lambda store: store.search(query))

    def label(self, summary: Summary, width: int) -> Line:
        marker = "● " if self._is_open(summary) else "  "
        updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.updated))
        facts = line((f"{counted(summary.messages, 'message')}  {updated}", self.colours.muted))
        return spread(line((marker, self.colours.accent), summary.title), facts, width)

    def describe(self, summary: Summary) -> str:
        """The text that the search matched, or else the conversation's id and model."""
        return summary.snippet or f"{summary.id}  {summary.model or ''}"

    def _is_open(self, summary: Summary) -> bool:
        return summary.id == self.session.conversation.id

    def action_rename(self) -> None:
        if self.current:
            self.attempt(self._rename(self.current))

    def action_delete(self) -> None:
        if self.current:
            self.attempt(self._delete(self.current))

    async def _rename(self, summary: Summary) -> None:
        title = await self.ask("Rename", summary.title)
        if not title:
            return
        await self.session.store.call(lambda store: store.rename(summary.id, title))
        if self._is_open(summary):
            self.session.conversation.title = title

    async def _delete(self, summary: Summary) -> None:
        """Delete a conversation once the user confirms. If it is the open one, start a new one."""
        messages = counted(summary.messages, "message")
        warning = f"Type y to delete “{summary.title}”, its {messages} and their traces for good."
        answer = await self.ask("Delete?", help=warning)
        if not answer or answer.lower() not in ("y", "yes"):
            return
        await self.session.store.call(lambda store: delete_conversation(store, summary.id))
        if self._is_open(summary):
            await self.session.open(Conversation())
