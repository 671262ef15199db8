"""Keeping the reply of `tokenglass run` in a conversation."""

from contextlib import suppress

from tokenglass.cli.output import say
from tokenglass.cli.prompt import Prompted
from tokenglass.configs.schema import DEFAULT
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Settings
from tokenglass.engine.conversations.store import Store, StoreError
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.conversations.turn import Turn
from tokenglass.engine.events import Event, Prompt, Token
from tokenglass.engine.tools.toolbox import Outcome


class SavedReply:
    """Writes each reply to its conversation as it arrives.

    Nothing is written until the prompt has been accepted. A fault in the database costs only the saving.
    """

    def __init__(self, conversation: Conversation, prompted: Prompted) -> None:
        self._turn = Turn(
            conversation, conversation.head, prompted.settings, prompted.messages, None, prompted.attachments
        )
        self._database_failed = False
        self.recording = Recording(request=self._turn.request)

    def retract(self) -> None:
        self._turn.retract()

    def listen(self, event: Event) -> None:
        """Save the reply so far, whenever that is due."""
        if isinstance(event, Prompt | Token) and not self._database_failed and self._turn.due():
            self._database_failed = self._save(ended=False) is not None

    def finish(self) -> str | None:
        """Save the whole reply. Returns the conversation's id, or None if that failed."""
        problem = self._save(ended=True)
        if problem:
            say(f"note: the conversation was not saved: {problem}")
            return None
        return self._turn.conversation.id

    def _save(self, ended: bool) -> StoreError | None:
        self._turn.sync(self.recording, self.recording.findings, self.recording.trace, ended)
        try:
            Store().save(self._turn.conversation, self._turn.entry)
        except StoreError as error:
            return error
        return None


def save_result(conversation: Conversation, outcome: Outcome) -> None:
    """Save a call's result at once, so that whatever happens next, the call is not offered again."""
    entry = conversation.add(*conversation.pending(conversation.head, [outcome.message]))
    entry.details["tool"] = outcome.figures()
    with suppress(StoreError):  # the next reply's save writes it too, and tells of a failure
        Store().save(conversation)


def continuing(conversation: Conversation, prompted: Prompted) -> Prompted:
    """The messages and settings with which a conversation goes on. A leading system message becomes its own."""
    messages = prompted.messages
    if messages and messages[0].role == "system":
        conversation.system = messages[0].content
        messages = messages[1:]
    settings = _resumed_settings(conversation, prompted.settings)
    _mention_dropped_settings(conversation, settings)
    return Prompted(messages, settings, prompted.attachments)


def _resumed_settings(conversation: Conversation, settings: Settings) -> Settings:
    """The settings, with the conversation's model, system prompt and the like where the user gave none."""
    model = settings.model
    if not model:
        model = None if settings.url else conversation.model
    system = conversation.system if settings.system is None else settings.system  # "" is off, None is unset
    return conversation.resumed(settings.changed(model=model, system=DEFAULT if system is None else system))


def _mention_dropped_settings(conversation: Conversation, settings: Settings) -> None:
    """Say if the last reply had an adapter, a template or a projector that this one lacks."""
    details = conversation.path[-1].details if conversation.path else {}
    earlier = details.get("settings", {})
    names = list(details.get("adapted", ()))
    names += [name for name in ("template", "mmproj") if earlier.get(name)]
    dropped = [name for name in names if name not in settings.origins]
    if dropped:
        say(f"note: The last reply had {', '.join(dropped)}, which this one has not: give that again to keep it.")
