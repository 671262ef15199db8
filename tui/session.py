"""The state of a chat and what can be done to it. Widgets only read this, when `changed` tells them to."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, named
from tokenglass.engine import Backend, EngineError, InputError, Interrupted, Message, Settings
from tokenglass.engine.conversations.carrying import left_behind
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.resuming import Start
from tokenglass.engine.conversations.tree import Conversation, lasting_model
from tokenglass.engine.conversations.turn import Turn
from tokenglass.engine.events import Event, Grown, Loaded, Notice, Token
from tokenglass.tui.archive import Archive
from tokenglass.tui.runner import Runner

if TYPE_CHECKING:
    from tokenglass.diagnostics.recording import Recording


@dataclass(eq=False)
class Note:
    """Something said to the user in the transcript. It is neither saved nor sent."""

    text: str
    after: str | None  # a message's id
    error: bool = False


class Session:
    def __init__(
        self, settings: Settings, connect: Callable[[Settings], Backend], conversation: Conversation | None = None
    ) -> None:
        self.changed: Callable[[], None] = lambda: None
        self.conversation = conversation or Conversation()
        self._before_resuming = settings
        self.settings = self.conversation.resumed(settings)
        self.runner = Runner(connect, lambda: self.changed())
        self.archive = Archive(self._report_saving)
        self.notes: list[Note] = []
        self._turn: Turn | None = None
        self.recording: Recording | None = None  # of the latest reply...
        self.recorded: Entry | None = None  # ...which is this one
        self._job = 0

    @property
    def live(self) -> Entry | None:
        """The reply being written."""
        return self._turn.entry if self._turn else None

    def advised(self, settings: Settings | None = None) -> Settings:
        """The settings as the next reply will have them, with the loaded model's own defaults."""
        loaded = self.runner.loaded
        return (settings or self.settings).advised(loaded.advice if loaded else {})

    @property
    def cache_use(self) -> tuple[int | None, int | None]:
        """Tokens in the cache, and how many of them were reused. Unknown once other work has had the engine."""
        reply = self.recording
        if not reply or reply.error or self._job != self.runner.started:
            return None, None
        return reply.kv_used, reply.cached_tokens

    def recording_of(self, entry: Entry) -> "Recording":
        from tokenglass.diagnostics import traces

        if entry is self.recorded and self.recording:
            return self.recording
        if not (trace := entry.details.get("trace")) or not Path(trace).exists():
            raise InputError("this reply has no trace: tracing was off, or newer traces have taken its room")
        return traces.load(Path(trace))

    def say(self, text: str, error: bool = False) -> None:
        self.notes = [*self.notes[-99:], Note(text, self.conversation.head, error)]
        self.changed()

    def hear(self, event: Event) -> None:
        """A listener for the backend's thread. Notices show at the next redraw."""
        if isinstance(event, Notice):
            self.notes = [*self.notes, Note(event.text, self.conversation.head)]

    def _report_saving(self, problem: str | None) -> None:
        failing = f"Not saving: {problem}. The chat goes on in memory, and /export writes it to a file."
        self.say(failing if problem else "Saving works again.", bool(problem))

    def require_idle(self) -> None:
        if self.live:
            raise InputError("a reply is being written; Esc stops it")

    async def load(self) -> bool:
        heard: list[Event] = []
        settings, self.runner.loaded = self.settings, None
        try:
            self.runner.loaded = await self.runner.run(settings, lambda b, hear: b.load(hear, settings), heard.append)
        except Interrupted:
            self.say("Loading was stopped. The next message starts it again.")
            return False
        except (InputError, EngineError) as error:
            self.say(sentence(error), error=True)
            return False
        for text in [event.text for event in heard if isinstance(event, Notice)]:
            self.say(text)
        self.changed()
        if model := lasting_model(settings):
            await self.archive.attempt(lambda store: store.remember_model(model))
        return True

    async def configure(self, settings: Settings) -> bool:
        """Use other settings from the next reply on. If they need a load and it fails, the old ones come back."""
        before, worked = self.settings, self.runner.loaded is not None
        reload = _loading(self.advised(before)) != _loading(self.advised(settings)) and bool(
            settings.model or settings.url
        )
        if reload:
            self.require_idle()
        self.settings = settings
        self.changed()
        if reload and not await self.load():
            if worked and self.settings is settings:
                self.settings = before
                self.say("The earlier settings are back.")
                await self.load()
            return False
        if settings.system != before.system:
            self.save()
        return True

    async def open(self, conversation: Conversation) -> None:
        """Turn to another conversation, with its system prompt and an empty cache."""
        self.require_idle()
        loaded_with = _loading(self.advised())
        self.conversation, self.notes, self.recording, self.recorded = conversation, [], None, None
        if conversation.entries:
            system = DEFAULT if conversation.system is None else conversation.system or None
            self.settings = self.settings.taking({"system": system}, Origin.SET_COMMAND)
        self._before_resuming = left_behind(self.settings, self._before_resuming)
        self.settings = conversation.resumed(self._before_resuming)
        self.changed()
        await self.runner.ask(lambda engine: engine.reset())
        if self.runner.loaded and _loading(self.advised()) != loaded_with:
            await self.load()

    def save(self, *changed: Entry) -> None:
        self.conversation.use(self.settings)
        self.archive.save(self.conversation, *changed)

    async def reply(self, parent: str | None, start: Start | None = None, question: Message | None = None) -> bool:
        """Write a reply, after adding `question`. False if it was refused, which leaves the conversation as it was."""
        from tokenglass.diagnostics.recorder import record
        from tokenglass.diagnostics.recording import Recording

        self.require_idle()
        turn = self._turn = Turn(self.conversation, parent, self.settings, [question] if question else [], start)
        recording, loop = Recording(request=turn.request), asyncio.get_running_loop()
        self.recorded, self.recording = turn.entry, recording
        self._job = self.runner.started + 1
        self.save()

        def listen(event: Event) -> None:
            if isinstance(event, Loaded | Grown):
                self.runner.loaded = recording.loaded
            elif isinstance(event, Token) and len(recording.tokens) == 1:  # the first token waits for no timer
                loop.call_soon_threadsafe(self.sync)
                loop.call_soon_threadsafe(self.changed)

        try:
            await self.runner.run(self.settings, lambda backend, heard: record(backend, recording, heard), listen)
        except Interrupted:
            pass
        except (InputError, EngineError) as error:
            recording.error = str(error)
            if isinstance(error, InputError) and not recording.prompt:
                self._turn = self.recorded = self.recording = None
                entries = turn.retract()
                self.save()
                await self.archive.attempt(lambda store: store.retract(*entries))
                self.say(sentence(error), error=True)
                return False
        finally:
            if self._turn is turn:
                self.sync(ended=True)
                self._turn = None
                self.changed()
        return True

    def add(self, parent: str | None, message: Message) -> None:
        """A message that gets no reply yet."""
        self.conversation.add(*self.conversation.pending(parent, [message]))
        self.save()
        self.changed()

    def sync(self, ended: bool = False) -> None:
        """Bring the live reply up to date with what the backend's thread has recorded."""
        if (turn := self._turn) and (recording := self.recording):
            turn.sync(recording, recording.findings, recording.trace, ended)
            if ended or turn.due():
                self.save(turn.entry)

    def close(self) -> list[Conversation]:
        """Returns the conversations that could not be saved."""
        self.changed = lambda: None
        self.runner.close()
        return self.archive.close()


def _loading(settings: Settings) -> dict[str, object]:
    """The settings that decide what is loaded."""
    names = named("Model", "Runtime", "Offload", "watch", "template")
    return {name: getattr(settings, name) for name in names if name != "draft"}


def sentence(error: object) -> str:
    """An error's text, to stand alone. Names of settings and files keep their case."""
    text = str(error)
    word = text.partition(" ")[0]
    plain = word.isalpha() and not text.startswith(f"{word} (")
    return (text[0].upper() + text[1:] if plain else text) + "." * (text[-1:] not in ".?!")
