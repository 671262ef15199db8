"""The single lines around the transcript: the title, the status and the key hints."""

import re

from tokenglass.tui.lines import Line, bar, cells, counted, duration, figure, hints, line, progress_line, spread
from tokenglass.tui.widgets.canvas import Canvas
from tokenglass.tui.widgets.composer import Composer
from tokenglass.tui.widgets.transcript import Transcript

# The most useful first: a narrow window shows only those.
_WRITING = {"Ctrl+J": "newline", "Tab": "messages", "Ctrl+T": "tokens", "F2": "panels", "F1": "help", "Ctrl+Q": "quit"}
_WRITING |= {"Ctrl+R": "regenerate", "F3": "diagnostics", "Ctrl+O": "conversations", "Ctrl+P": "commands"}
_SELECTING = {"↑↓": "select", "←→": "versions", "e": "edit", "r": "regenerate", "t": "tokens", "w": "why"}
_SELECTING |= {"Esc": "back", "y": "copy", "c": "continue", "p": "prompt", "Space": "fold", "m": "raw"}
_WAITING = {"Esc": "stop", "PgUp": "scroll", "F2": "panels", "F3": "diagnostics", "F1": "help", "Ctrl+Q": "quit"}
_EDITING = {"Enter": "send as a new version", "Esc": "leave it as it was"}


class TitleBar(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        session, ink, loaded = self.session, self.ink, self.session.runner.loaded
        left = line((" ◇ Tokenglass  ", ink.title), session.conversation.title)
        right = line(("not saved  ", ink.bad)) if session.archive.problem else ()
        if session.settings.raw:
            right += line(("raw", ink.warn))
        if loaded:
            detail = "endpoint" if loaded.remote else loaded.quantisation or ""
            name = re.sub(rf"[-_.:]{re.escape(detail)}$", "", loaded.title or loaded.name, flags=re.IGNORECASE)
            right += line("  ", name[: max(8, width // 3)], (f" {detail} ", ink.muted))
        return [spread(left, right, width)]


class StatusBar(Canvas):
    """What the backend is doing. With the panels folded away, also their main figures."""

    figures = False

    def draw(self, width: int, height: int) -> list[Line]:
        left, right = line("  ") + self._activity(), self._figures() if self.figures else ()
        return [spread(left, right if cells(left) + cells(right) < width else (), width)]

    def _activity(self) -> Line:
        session, runner, ink = self.session, self.session.runner, self.ink
        if runner.stopping:
            return line(("Stopping", ink.warn), (" · Esc again ends the engine", ink.muted))
        if progress := runner.progress:
            return progress_line(progress, ink, runner.estimate.words(progress))
        if self.screen.query_one(Transcript).place:
            return line(("↓ more below", ink.warn), (" · PgDn", ink.muted))
        if session.live and session.recording and session.recording.tokens:
            unit = "chunk" if session.recording.remote else "token"
            return line(("● ", ink.accent), (counted(len(session.recording.tokens), unit), ink.muted))
        if runner.jobs:
            return line(("● Waiting for the first token" if runner.loaded else "● Starting…", ink.accent))
        return ()

    def _figures(self) -> Line:
        ink, reply, loaded = self.ink, self.session.recording, self.session.runner.loaded
        row: Line = ()
        if loaded and loaded.context and (used := self.session.cache_use[0]) is not None:
            row = line(("KV ", ink.muted)) + bar(6, ink, (used / loaded.context, ink.accent))
            growth = f"→{loaded.context_limit:,}" if loaded.can_grow else ""
            row += line(f" {used:,}", (f"/{loaded.context:,}{growth}  ", ink.muted))
        if reply and reply.tokens and loaded and reply.loaded and reply.loaded.label == loaded.label:
            row += line(("first ", ink.muted), duration(reply.ttft_ms), "  ")
            row += line(figure(reply.tokens_per_second, "{:.1f}"), (" tok/s ", ink.muted))
        return row


class KeyBar(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        if self.screen.query_one(Transcript).has_focus:
            keys = _SELECTING
        elif self.session.runner.jobs:
            keys = _WAITING
        else:
            keys = _EDITING if self.screen.query_one(Composer).editing else _WRITING
        return [line(" ") + hints(self.ink, width - 2, *keys.items())]
