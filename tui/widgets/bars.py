"""The single lines around the transcript: the title, the status and the key hints."""

import re

from tokenglass.engine.events import Loaded
from tokenglass.tui.formatting import counted, duration, figure
from tokenglass.tui.lines import BLANK, Line, bar, key_hints, line, progress_line, spread, width_of
from tokenglass.tui.session import Session
from tokenglass.tui.widgets import sampling
from tokenglass.tui.widgets.canvas import Canvas
from tokenglass.tui.widgets.composer import Composer
from tokenglass.tui.widgets.transcript import Transcript

# The most useful keys come first, because a narrow window shows only those.
_KEYS_WHILE_WRITING = {
    "Ctrl+J": "newline",
    "Tab": "messages",
    "Ctrl+T": "tokens",
    "F2": "panels",
    "F1": "help",
    "Ctrl+Q": "quit",
    "Ctrl+R": "regenerate",
    "F8": "over time",
    "F3": "diagnostics",
    "Ctrl+O": "conversations",
    "Ctrl+P": "commands",
}
_KEYS_WHILE_SELECTING = {
    "↑↓": "select",
    "←→": "versions",
    "e": "edit",
    "r": "regenerate",
    "t": "tokens",
    "w": "why",
    "Esc": "back",
    "y": "copy",
    "v": "compare",
    "c": "continue",
    "p": "prompt",
    "Space": "fold",
    "m": "raw",
}
_KEYS_WHILE_BUSY = {
    "Esc": "stop",
    "PgUp": "scroll",
    "F2": "panels",
    "F3": "diagnostics",
    "F1": "help",
    "Ctrl+Q": "quit",
}
_KEYS_WHILE_EDITING = {"Enter": "send as a new version", "Esc": "leave it as it was"}

_MIN_MODEL_NAME_WIDTH = 8
_CACHE_BAR_WIDTH = 6


class TitleBar(Canvas):
    """The conversation's title on the left, and on the right any warnings and the model."""

    def draw(self, width: int, height: int) -> list[Line]:
        session = self.session
        colours = self.colours
        left = line((" ◇ Tokenglass  ", colours.title), session.conversation.title)
        right = BLANK
        if session.store.problem:
            right += line(("not saved  ", colours.bad))
        if session.settings.raw:
            right += line(("raw", colours.warn))
        if session.runner.loaded:
            right += self._model(session.runner.loaded, name_width=max(_MIN_MODEL_NAME_WIDTH, width // 3))
        return [spread(left, right, width)]

    def _model(self, loaded: Loaded, name_width: int) -> Line:
        """The model's name and its quantisation, which is taken off the end of the name so that it shows once."""
        detail = "endpoint" if loaded.remote else (loaded.quantisation or "")
        name = re.sub(rf"[-_.:]{re.escape(detail)}$", "", loaded.title or loaded.name, flags=re.IGNORECASE)
        return line("  ", name[:name_width], (f" {detail} ", self.colours.muted))


class StatusBar(Canvas):
    """What the backend is doing. While the panels are hidden, also their main figures."""

    def __init__(self, session: Session, transcript: Transcript) -> None:
        super().__init__(session)
        self.transcript = transcript
        self.shows_figures = False

    def draw(self, width: int, height: int) -> list[Line]:
        left = line("  ") + self._activity()
        right = self._cache_figures() + self._speed_figures() if self.shows_figures else BLANK
        if width_of(left) + width_of(right) >= width:
            right = BLANK
        return [spread(left, right, width)]

    def _activity(self) -> Line:
        """The most pressing thing to say about what is going on, if anything is."""
        runner = self.session.runner
        colours = self.colours
        if runner.stopping:
            return line(("Stopping", colours.warn), (" · Esc again ends the engine", colours.muted))
        if self.session.running_call:
            return line((f"● Running {self.session.running_call.call.name}…", colours.accent))
        progress = runner.progress
        if progress:
            return progress_line(progress, colours, runner.step_timer.time_left(progress))
        if self.transcript.is_scrolled_up:
            return line(("↓ more below", colours.warn), (" · PgDn", colours.muted))
        recording = self.session.recording
        if self.session.live_reply and recording and recording.tokens:
            unit = "chunk" if recording.remote else "token"
            return line(("● ", colours.accent), (counted(len(recording.tokens), unit), colours.muted))
        if runner.busy and not runner.loaded:
            return line(("● Starting…", colours.accent))
        if self.session.live_reply:
            return line(("● Waiting for the first token", colours.accent))
        return BLANK

    def _cache_figures(self) -> Line:
        """How full the KV cache is, and how far the context can grow."""
        colours = self.colours
        loaded = self.session.runner.loaded
        used, _, outdated = self.session.cache_use
        if not loaded or not loaded.context or used is None:
            return BLANK
        meter = bar(_CACHE_BAR_WIDTH, colours, (used / loaded.context, colours.muted if outdated else colours.accent))
        growth = f"→{loaded.context_limit:,}" if loaded.can_grow else ""
        counts = line(f" {used:,}", (f"/{loaded.context:,}{growth}  ", colours.muted))
        return line(("KV was " if outdated else "KV ", colours.muted)) + meter + counts

    def _speed_figures(self) -> Line:
        """The latest reply's time to its first token and its rate, unless another model wrote it."""
        reply = self.session.recording
        loaded = self.session.runner.loaded
        if not (reply and reply.tokens and reply.loaded and loaded) or reply.loaded.label != loaded.label:
            return BLANK
        muted = self.colours.muted
        rate = figure(reply.tokens_per_second, "{:.1f}")
        return line(("first ", muted), duration(reply.ttft_ms), "  ", rate, (" tok/s ", muted))


class KeyBar(Canvas):
    """The keys that suit what the user is doing."""

    def draw(self, width: int, height: int) -> list[Line]:
        return [key_hints(self._useful_keys().items(), width - 2, self.colours)]

    def _useful_keys(self) -> dict[str, str]:
        if self.screen.query_one(Transcript).has_focus:
            return _KEYS_WHILE_SELECTING
        if self.screen.query_one(sampling.SamplingBar).has_focus:
            return sampling.KEY_HINTS
        if self.session.busy:
            return _KEYS_WHILE_BUSY
        if self.screen.query_one(Composer).editing:
            return _KEYS_WHILE_EDITING
        return _KEYS_WHILE_WRITING
