"""Keeping the reply of `tokenglass run` in a conversation."""

from tokenglass.cli.output import say
from tokenglass.configs.schema import DEFAULT
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Message, Settings
from tokenglass.engine.conversations.store import Store, StoreError
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.conversations.turn import Turn
from tokenglass.engine.events import Event, Prompt, Token


class Saving:
    """Nothing is written until the prompt has been accepted. A fault in the database costs only the saving."""

    def __init__(self, name: str | None, messages: list[Message], settings: Settings) -> None:
        conversation = Store().load(name) if name else Conversation()
        if messages and messages[0].role == "system":
            conversation.system, messages = messages[0].content, messages[1:]
        model = settings.model or (None if settings.url else conversation.model)
        system = conversation.system if settings.system is None else settings.system  # "" is off, None is unset
        settings = conversation.resumed(settings.changed(model=model, system=DEFAULT if system is None else system))
        last = conversation.path[-1].details if conversation.path else {}
        earlier = last.get("settings", {})
        had = [*last.get("adapted", ()), *(name for name in ("template", "mmproj") if earlier.get(name))]
        if left := [name for name in had if name not in settings.origins]:
            say(f"note: The last reply had {', '.join(left)}, which this one has not: give that again to keep it.")
        self._turn = Turn(conversation, conversation.head, settings, messages, None)
        self.recording, self._works = Recording(request=self._turn.request), True

    def listen(self, event: Event) -> None:
        if isinstance(event, Prompt | Token) and self._works and self._turn.due():
            self._works = not self._save(ended=False)

    def finish(self) -> str | None:
        """The conversation's id, if it was saved."""
        if problem := self._save(ended=True):
            say(f"note: the conversation was not saved: {problem}")
        return None if problem else self._turn.conversation.id

    def _save(self, ended: bool) -> StoreError | None:
        self._turn.sync(self.recording, self.recording.findings, self.recording.trace, ended)
        try:
            Store().save(self._turn.conversation, self._turn.entry)
        except StoreError as error:
            return error
        return None
