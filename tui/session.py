"""The state of a chat, and what can be done to it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, named
from tokenglass.engine import Backend, EngineError, InputError, Interrupted, Listener, Message, Settings
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.reply_start import Start
from tokenglass.engine.conversations.resumed_settings import without_carried_over
from tokenglass.engine.conversations.tree import Conversation, absolute_model
from tokenglass.engine.conversations.turn import Turn
from tokenglass.engine.errors import CannotLoad, Crashed, LoadRefused, OutOfMemory, PromptTooLong
from tokenglass.engine.events import Event, Grown, Loaded, Notice, Token
from tokenglass.engine.request import Cancellation
from tokenglass.engine.text.attachments import Attachment
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.tools.toolbox import Toolbox
from tokenglass.tui.background_store import BackgroundStore
from tokenglass.tui.formatting import sentence
from tokenglass.tui.runner import Runner
from tokenglass.tui.too_long import too_long

if TYPE_CHECKING:
    from tokenglass.diagnostics.recording import Recording

_KEPT_NOTES = 100
_BASE_MODEL = (
    "This model has no chat template, so it is taken for a base model: it continues your text, and answers no "
    "questions. Write the start of something. /set template FILE gives it a template."
)


@dataclass(eq=False)
class Note:
    """Something said to the user in the transcript. It is neither saved nor sent."""

    text: str
    after: str | None  # the id of the message that it follows
    error: bool = False


class CacheUse(NamedTuple):
    """The tokens in the KV cache after the latest reply, and how many of them that reply reused."""

    used: int | None = None
    reused: int | None = None
    outdated: bool = False  # another job has had the engine since


class RunningCall(NamedTuple):
    call: ToolCall
    cancellation: Cancellation


def _do_nothing() -> None:
    pass


class Session:
    """A conversation with its settings, backend and database. Widgets only read it, when `on_change` tells them to."""

    def __init__(
        self,
        settings: Settings,
        connect: Callable[[Settings], Backend],
        conversation: Conversation | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self.on_change: Callable[[], None] = _do_nothing
        self.conversation = conversation or Conversation()
        self._settings_before_resuming = settings
        self.settings = self.conversation.resumed(settings)
        self.runner = Runner(connect, lambda: self.on_change())  # looked up late, because the screen replaces it
        self.store = BackgroundStore(self._note_saving_problem)
        self.notes: list[Note] = []
        self.recording: Recording | None = None  # of the latest reply
        self.failed_load: Recording | None = None  # the last load, if it failed
        self.recorded_entry: Entry | None = None  # that reply
        self.whole_reply: Entry | None = None  # the same, if the model wrote it from its start to its end
        self.toolbox = toolbox
        self.running_call: RunningCall | None = None
        self._recorded_job = 0  # the runner's count of started jobs, as of that reply
        self._turn: Turn | None = None

    @property
    def live_reply(self) -> Entry | None:
        """The reply that is being written."""
        return self._turn.entry if self._turn else None

    @property
    def live_settings(self) -> Settings | None:
        """The settings of the reply that is being written, which no later change reaches."""
        return self.effective_settings(self._turn.request.settings) if self._turn else None

    @property
    def cache_use(self) -> CacheUse:
        """What the latest reply left in the cache, if the loaded model wrote it."""
        recording = self.recording
        loaded = self.runner.loaded
        if not recording or recording.error or not (recording.loaded and loaded):
            return CacheUse()
        if (recording.loaded.source, recording.loaded.name) != (loaded.source, loaded.name):
            return CacheUse()
        return CacheUse(recording.kv_used, recording.cached_tokens, self._recorded_job != self.runner.jobs_started)

    @property
    def busy(self) -> bool:
        return self.runner.busy or self.running_call is not None

    def stop(self) -> None:
        if self.running_call:
            self.running_call.cancellation.cancel()
        else:
            self.runner.stop()

    @property
    def call_awaiting_yes(self) -> ToolCall | None:
        """The first open call, if it is to a tool that can be run."""
        if not self.toolbox or self.live_reply or self.running_call:
            return None
        calls = self.conversation.open_calls(self.conversation.head)
        return calls[0] if calls and calls[0].name in self.toolbox.tools else None

    def request_settings(self, *, after_result: bool = False) -> Settings:
        """The settings with the tools of --mcp, which stay out of the session's own, and so out of its presets."""
        return self.toolbox.offered_in(self.settings, after_result=after_result) if self.toolbox else self.settings

    def effective_settings(self, settings: Settings | None = None) -> Settings:
        """The session's settings, or these, as a reply would have them: with the loaded model's own defaults."""
        loaded = self.runner.loaded
        advice = loaded.advice if loaded else {}
        return (settings or self.settings).advised(advice)

    def recording_of(self, entry: Entry) -> "Recording":
        """A reply's recording: from memory for the latest, otherwise from its trace. Raises InputError."""
        from tokenglass.diagnostics import traces

        if entry is self.recorded_entry and self.recording:
            return self.recording
        trace = entry.details.get("trace")
        if not trace or not Path(trace).exists():
            raise InputError("this reply has no trace: tracing was off, or newer traces have taken its room")
        return traces.load(Path(trace))

    async def tokens_of(self, entry: Entry) -> list[Token]:
        """A reply's tokens so far. Raises InputError."""
        if entry is self.live_reply and self.recording:
            return list(self.recording.tokens)
        return await self.store.call(lambda store: store.tokens(entry))

    def require_idle(self) -> None:
        if self.live_reply:
            raise InputError("a reply is being written; Esc stops it")
        if self.running_call:
            raise InputError("a tool is running; Esc stops the wait")

    def add_note(self, text: str, *, error: bool = False) -> None:
        """Say something to the user, at the end of the transcript."""
        notes = [*self.notes, Note(text, self.conversation.head, error)]
        self.notes = notes[-_KEPT_NOTES:]
        self.on_change()

    def note_notices(self, event: Event) -> None:
        """A listener that makes a note of each notice. It runs on the backend's thread, so it asks for no redraw."""
        if isinstance(event, Notice):
            self.notes = [*self.notes, Note(event.text, self.conversation.head)]

    def _note_saving_problem(self, problem: str | None) -> None:
        if problem:
            advice = "The chat goes on in memory, and /export writes it to a file."
            self.add_note(f"Not saving: {problem}. {advice}", error=True)
        else:
            self.add_note("Saving works again.")

    async def load(self) -> bool:
        """Load the model that the settings name, and return whether that worked. A failure becomes a note."""
        settings = self.settings
        events: list[Event] = []

        def load_model(backend: Backend, listener: Listener) -> Loaded:
            try:
                return backend.load(listener, settings)
            except (CannotLoad, Crashed, OutOfMemory) as error:
                from tokenglass.diagnostics.recorder import record_failed_load

                self.failed_load = record_failed_load(settings, error)
                raise

        self.runner.loaded = None
        self.failed_load = None
        try:
            self.runner.loaded = await self.runner.run(settings, load_model, events.append)
        except Interrupted:
            self.add_note("Loading was stopped. The next message starts it again.")
            return False
        except (InputError, EngineError) as error:
            self.add_note(self._load_failure(error), error=True)
            return False
        for event in events:
            if isinstance(event, Notice):
                self.add_note(event.text)
        self._suit_base_model(self.runner.loaded)
        self.on_change()
        model = absolute_model(settings)
        if model:
            await self.store.attempt(lambda store: store.remember_model(model))
        return True

    def _suit_base_model(self, loaded: Loaded) -> None:
        """Turn `raw` on for a model that has no template, and off again for one that has, unless the user set it."""
        was_raw = self.settings.raw
        if not self.settings.comes_from("raw", Origin.DEFAULT, Origin.NO_TEMPLATE):
            return
        is_base_model = loaded.has_template is False and not self.effective_settings().template
        self.settings = self.settings.taking({"raw": True if is_base_model else DEFAULT}, Origin.NO_TEMPLATE)
        if is_base_model and not was_raw:
            self.add_note(_BASE_MODEL)

    def _load_failure(self, error: Exception) -> str:
        message = str(error)
        if isinstance(error, LoadRefused):
            from tokenglass.diagnostics.why.start import brief

            message = brief.of_refusal(error)
        return sentence(message)

    async def configure(self, settings: Settings) -> bool:
        """Use other settings from the next reply on. Returns False if they need a load and it fails.

        The earlier settings then come back, provided that a model was loaded with them.
        """
        earlier = self.settings
        was_loaded = self.runner.loaded is not None
        load_changes = self._load_settings(earlier) != self._load_settings(settings)
        needs_load = load_changes and bool(settings.model or settings.url)
        if needs_load:
            self.require_idle()
        self.settings = settings
        self.on_change()
        if needs_load:
            load_worked = await self.load()
            if not load_worked:
                if was_loaded and self.settings is settings:  # they may have been changed again meanwhile
                    await self._restore(earlier)
                return False
        if settings.system != earlier.system:
            self.save()
        return True

    async def _restore(self, settings: Settings) -> None:
        self.settings = settings
        self.add_note("The earlier settings are back.")
        await self.load()

    def _load_settings(self, settings: Settings) -> dict[str, object]:
        """The values that decide what is loaded, so that a change to one of them needs a new load."""
        effective = self.effective_settings(settings)
        names = named("Model", "Runtime", "Offload", "watch", "template")
        return {name: getattr(effective, name) for name in names if name != "draft"}

    async def open(self, conversation: Conversation) -> None:
        """Turn to another conversation, with its system prompt and settings, and an empty cache."""
        self.require_idle()
        loaded_with = self._load_settings(self.settings)
        self.conversation = conversation
        self.notes = []
        self.recording = None
        self.recorded_entry = None
        self.whole_reply = None
        if conversation.entries:
            self.settings = self.settings.taking({"system": _system_setting(conversation)}, Origin.SET_COMMAND)
        self._settings_before_resuming = without_carried_over(self.settings, self._settings_before_resuming)
        self.settings = conversation.resumed(self._settings_before_resuming)
        self.on_change()
        await self.runner.ask(lambda engine: engine.reset())
        if self.runner.loaded and self._load_settings(self.settings) != loaded_with:
            await self.load()

    def save(self, *changed: Entry) -> None:
        """Save the conversation in the background, with the present settings and these changed messages."""
        self.conversation.use(self.settings)
        self.store.save(self.conversation, *changed)

    def add_message(self, parent: str | None, message: Message, details: dict[str, Any] | None = None) -> None:
        """Add a message that gets no reply yet."""
        entry = self.conversation.add(*self.conversation.pending(parent, [message]))
        entry.details |= details or {}
        self.save()
        self.on_change()

    async def reply(
        self,
        parent: str | None,
        start: Start | None = None,
        question: Message | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> bool:
        """Write a reply, after adding `question`. False if it was refused, which leaves the conversation as it was."""
        from tokenglass.diagnostics.recorder import record
        from tokenglass.diagnostics.recording import Recording

        self.require_idle()
        new_messages = [question] if question else []
        last = question or self.conversation.entries.get(parent or "")
        settings = self.request_settings(after_result=last is not None and last.role == "tool")
        turn = Turn(self.conversation, parent, settings, new_messages, start, attachments)
        self._turn = turn
        recording = Recording(request=turn.request)
        self.recording = recording
        self.recorded_entry = turn.entry
        self._recorded_job = self.runner.jobs_started + 1
        self.save()
        loop = asyncio.get_running_loop()

        def record_reply(backend: Backend, listener: Listener) -> None:
            record(backend, recording, listener)

        def on_event(event: Event) -> None:
            if isinstance(event, Loaded | Grown):
                self.runner.loaded = recording.loaded
            elif isinstance(event, Token) and len(recording.tokens) == 1:  # the first token waits for no timer
                loop.call_soon_threadsafe(self.sync)
                loop.call_soon_threadsafe(self.on_change)

        try:
            await self.runner.run(self.settings, record_reply, on_event)
        except Interrupted:
            pass
        except (InputError, EngineError) as error:
            recording.error = str(error)
            was_refused = isinstance(error, InputError) and not recording.prompt
            if was_refused:
                await self._retract(turn)
                self.add_note(too_long(error) if isinstance(error, PromptTooLong) else sentence(error), error=True)
                return False
        finally:
            if self._turn is turn:
                self.sync(ended=True)
                self._turn = None
                self.on_change()
        self.whole_reply = turn.entry if start is None and recording.done and recording.done.ended else None
        return True

    async def _retract(self, turn: Turn) -> None:
        """Take a turn that never began out of the conversation and the database."""
        self._turn = None
        self.recorded_entry = None
        self.recording = None
        entries = turn.retract()
        self.save()
        await self.store.attempt(lambda store: store.retract(*entries))

    def sync(self, *, ended: bool = False) -> None:
        """Bring the live reply up to date with what the backend's thread has recorded, and save it when that is due."""
        turn = self._turn
        recording = self.recording
        if turn and recording:
            turn.sync(recording, recording.findings, recording.trace, ended)
            if ended or turn.due():
                self.save(turn.entry)

    def close(self) -> list[Conversation]:
        """End the backend and finish saving. Returns the conversations that could not be saved."""
        self.on_change = _do_nothing
        self.runner.close()
        return self.store.close()


def _system_setting(conversation: Conversation) -> object:
    """The value of the `system` setting that gives a conversation its own system prompt."""
    if conversation.system is None:
        return DEFAULT
    return conversation.system or None  # an empty one means that it was turned off
