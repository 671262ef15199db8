"""The page that plots a conversation's replies, and shows what fills its context."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.style import Style
from textual.binding import Binding

from tokenglass.engine import InputError, Request
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.text.preview import ContextUse
from tokenglass.engine.worker.handles import context_use
from tokenglass.tui.column_chart import Figure, column_chart
from tokenglass.tui.formatting import counted, duration, sentence
from tokenglass.tui.lines import BLANK, Line, bar, fit, line, section_title, side_by_side, wrap
from tokenglass.tui.screens.page import Page
from tokenglass.tui.session import Session
from tokenglass.tui.turn_figures import turn_figures

_TWO_COLUMNS_FROM_WIDTH = 130
_COLUMN_GAP = 4
_ROWS_AROUND_CHARTS = 11  # the page's own, and each chart's title, numbers and gap
_CHART_HEIGHTS = (3, 10)
_EXCERPT_CHARACTERS = 200
_FIGURES_WIDTH = 15


class Share(NamedTuple):
    """One thing in the context."""

    label: str
    tokens: int
    style: Style


class StatsPage(Page[None]):
    BINDINGS = [Binding("f8", "close")]
    heading = "Over time"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        conversation = session.conversation
        self._sent = conversation.sent(conversation.head)
        self._use: ContextUse | None = None
        self._why_unknown = "Counting…"

    def on_mount(self) -> None:
        self.run_worker(self._measure())

    async def _measure(self) -> None:
        session = self.session
        conversation = session.conversation
        request = Request(conversation.messages(conversation.head), session.request_settings())
        files = [[text for _, text in _files_in(entries)] for entries in self._sent]
        self._why_unknown = "It can be counted only while a local model is loaded and idle."
        try:
            self._use = await session.runner.ask(lambda engine: engine.call(context_use.measure, request, files))
        except InputError as error:
            self._why_unknown = sentence(error)
        self.redraw()

    def rows(self, width: int) -> list[Line]:
        if width < _TWO_COLUMNS_FROM_WIDTH:
            return [*self._charts(width), *self._context_rows(width)]
        column_width = (width - _COLUMN_GAP) // 2
        return side_by_side(self._charts(column_width), self._context_rows(column_width), column_width + _COLUMN_GAP)

    def _charts(self, width: int) -> Iterator[Line]:
        figures = turn_figures(self.session.conversation.path)
        if not figures:
            yield from (line(("No reply has ended yet.", self.colours.muted)), BLANK)
            return
        first_tokens, speeds, used, reused = map(list, zip(*figures, strict=True))
        yield from self._chart("First token", first_tokens, duration, width)
        yield from self._chart("Speed", speeds, "{:.1f} tok/s".format, width)
        yield from self._chart("Cache, with the reused part in blue", used, "{:,.0f}".format, width, reused)

    def _chart(
        self,
        title: str,
        values: list[Figure],
        as_text: Callable[[float], str],
        width: int,
        lower_parts: list[Figure] | None = None,
    ) -> Iterator[Line]:
        last = values[-1]
        yield section_title(title, width, self.colours, "" if last is None else f"last reply {as_text(last)}")
        if all(value is None for value in values):
            yield line(("Not measured.", self.colours.muted))
        else:
            lowest, highest = _CHART_HEIGHTS
            height = min(highest, max(lowest, (self.size.height - _ROWS_AROUND_CHARTS) // 3 - 1))
            yield from column_chart(values, as_text, width, height, self.colours, lower_parts or ())
        yield BLANK

    def _context_rows(self, width: int) -> Iterator[Line]:
        colours = self.colours
        use = self._use
        note = f"{use.total:,} of {use.capacity:,} tokens" if use else ""
        yield section_title("What fills the context", width, colours, note)
        if not use:
            yield from wrap(width, (self._why_unknown, colours.muted))
            return
        shares = [share for share in self._shares(use) if share.tokens]
        largest = max(share.tokens for share in shares)
        bar_width = width // 4
        for share in shares:
            label = fit(line(share.label), width - bar_width - _FIGURES_WIDTH)
            figures = line(f"{share.tokens:>8,}", (f"{share.tokens / use.total:>5.0%}  ", colours.muted))
            yield label + figures + bar(bar_width, colours, (share.tokens / largest, share.style))
        if use.dropped:
            yield line((f"Outside the context: the oldest {counted(use.dropped, 'message')}.", colours.warn))

    def _shares(self, use: ContextUse) -> Iterator[Share]:
        """The system prompt and the tools, each turn's messages with their files and images, and the template."""
        colours = self.colours
        yield Share("System prompt", use.system, colours.keyword)
        yield Share("Tools", use.tools, colours.keyword)
        first_kept = len(self._sent) - len(use.messages)
        turn = sum(1 for entries in self._sent[:first_kept] if entries[0].role == "user")
        for entries, message in zip(self._sent[first_kept:], use.messages, strict=True):
            entry = entries[0]
            if entry.role == "user":
                turn += 1
                yield Share(f"{turn:<3}You: {_excerpt(entry)}", message.text, colours.user)
            else:
                name = "Reply" if entry.role == "assistant" else "Tool result"
                yield Share(f"   {name}: {_excerpt(entry)}", message.text, colours.accent)
            for (name, _), tokens in zip(_files_in(entries), message.files, strict=True):
                yield Share(f"   File: {name}", tokens, colours.warn)
            images = [image for entry in entries for image in entry.images]
            for image, tokens in zip(images, message.images, strict=True):
                yield Share(f"   Image: {image.name}", tokens, colours.warn)
        yield Share("The chat template's own text", use.template, colours.muted)


def _files_in(entries: list[Entry]) -> list[tuple[str, str]]:
    return [(file.name, file.text) for entry in entries for file in entry.files]


def _excerpt(entry: Entry) -> str:
    """The first words of a message, without its files."""
    text = entry.content
    for file in entry.files:
        text = text.replace(file.text, "")
    return " ".join(text.strip()[:_EXCERPT_CHARACTERS].split())
