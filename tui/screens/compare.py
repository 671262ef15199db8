"""Two versions of a reply side by side."""

from collections.abc import Iterator, Sequence
from functools import partial

from rich.style import Style
from textual.binding import Binding

from tokenglass.engine import Settings
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.versions import Parting, partings
from tokenglass.engine.events import Token
from tokenglass.tui.alternatives import percent
from tokenglass.tui.formatting import probability_of, sentence, show_spaces
from tokenglass.tui.lines import BLANK, Line, divider, line, progress_line, side_by_side, wrap
from tokenglass.tui.message_lines import Highlight, footer, highlighted_rows, version_label
from tokenglass.tui.runner import FRAME_SECONDS
from tokenglass.tui.screens.page import Page
from tokenglass.tui.session import Session

_COLUMN_GAP = 3
_PARTING_STYLE = Style(reverse=True)
_CHOSEN_STYLE = Style(reverse=True)


class ComparePage(Page[Entry]):
    """Dismissed with the reply that the user keeps.

    If `second` is settings, the session takes them and writes that reply here, where nothing else can come between.
    """

    BINDINGS = [
        Binding("left,h", "choose(0)", priority=True),
        Binding("right,l", "choose(1)", priority=True),
        Binding("enter", "keep"),
    ]
    KEY_HINTS = [("←→", "choose"), ("Enter", "keep it"), ("↑↓", "scroll"), ("Esc", "stop, or back")]
    heading = "Compare"

    def __init__(self, session: Session, first: Entry, second: Entry | Settings) -> None:
        super().__init__(session)
        self._second = second
        self._entries = [first, second] if isinstance(second, Entry) else [first]
        self._tokens: list[list[Token]] = []
        self._partings: tuple[Parting, Parting] | None = None
        self._chosen = 0
        self._is_writing = isinstance(second, Settings)

    def on_mount(self) -> None:
        self.run_worker(self._complete())

    async def _complete(self) -> None:
        session = self.session
        if isinstance(self._second, Settings):
            timer = self.set_interval(FRAME_SECONDS, self.redraw)
            was_taken = await session.configure(self._second) and await session.reply(self._entries[0].parent)
            timer.stop()
            if not was_taken or not session.recorded_entry:  # a note in the chat says why
                self.dismiss()
                return
            self._entries.append(session.recorded_entry)
        self._tokens = [await session.store.attempt(partial(_tokens_of, entry)) or [] for entry in self._entries]
        self._partings = partings(self._entries, self._tokens)
        self._is_writing = False
        self.redraw()

    def subheading(self) -> Line:
        colours = self.colours
        runner = self.session.runner
        if runner.progress:
            return progress_line(runner.progress, colours, runner.step_timer.time_left(runner.progress))
        if not self._tokens:
            return line(("● Writing…" if self._is_writing else "", colours.accent))
        if not self._partings:
            return line(("The two texts are the same.", colours.good))
        return line(("They part at the marked token. Both stay as versions.", colours.muted))

    def rows(self, width: int) -> Sequence[Line]:
        """The two columns' headings, figures and texts, each pair from the same row on."""
        live = self.session.live_reply
        entries = [self._entries[0], live] if live else self._entries
        column_width = (width - _COLUMN_GAP) // 2
        rows: list[Line] = []
        for section in (self._heading_rows, self._figure_rows, self._text_rows):
            left = list(section(0, entries, column_width))
            right = list(section(1, entries, column_width)) if len(entries) > 1 else []
            rows += side_by_side(left, right, column_width + _COLUMN_GAP)
        return rows

    def _heading_rows(self, side: int, entries: list[Entry], width: int) -> Iterator[Line]:
        colours = self.colours
        entry = entries[side]
        name = f" {entry.details.get('label') or 'Assistant'} "
        is_chosen = side == self._chosen and not self._is_writing
        yield from wrap(width, (name, colours.title + _CHOSEN_STYLE if is_chosen else colours.title))
        settings = version_label(entry, entries)
        if settings:
            yield from wrap(width, (settings, colours.warn))

    def _figure_rows(self, side: int, entries: list[Entry], width: int) -> Iterator[Line]:
        colours = self.colours
        entry = entries[side]
        if entry is not self.session.live_reply:
            yield from wrap(width, *footer(entry.details, colours))
            usage = entry.details.get("usage", {})
            if usage.get("prompt_tokens") and usage.get("cached_tokens") is not None:  # which hastens the first token
                cached = f"{usage['cached_tokens']:,} of the prompt's {usage['prompt_tokens']:,} cached"
                yield from wrap(width, (cached, colours.muted))
        if entry.details.get("error"):
            yield from wrap(width, (sentence(entry.details["error"]), colours.bad))
        for finding in entry.details.get("findings", []):
            yield from wrap(width, (f"▲ {finding['kind']}", colours.bad))
        if self._partings:
            yield from wrap(width, self._parting_text(side))

    def _parting_text(self, side: int) -> str:
        assert self._partings
        parting = self._partings[side]
        if parting.token_index is None:
            has_ended = parting.start >= len(self._entries[side].content)
            return "has ended there" if has_ended else f"parts at character {parting.start + 1:,}"
        token = self._tokens[side][parting.token_index]
        text = show_spaces(token.text).replace("\n", "↵") or token.piece or ""
        chance = "" if token.logprob is None else f" ({percent(probability_of(token.logprob))})"
        return f"parts at {'chunk' if token.id is None else 'token'} {parting.token_index + 1:,}: {text}{chance}"

    def _text_rows(self, side: int, entries: list[Entry], width: int) -> Iterator[Line]:
        """The text as it was written, with what both share muted."""
        highlights = []
        if self._partings:
            start, end, _ = self._partings[side]
            highlights = [Highlight(0, start, self.colours.muted), Highlight(start, end, _PARTING_STYLE)]
        yield divider(width, self.colours)
        yield from highlighted_rows(entries[side].content, highlights, width)
        for call in entries[side].calls:
            if not call.text:  # a server's call is no part of the text
                yield from wrap(width, f"{call.name}({call.arguments})")
        yield BLANK

    def action_choose(self, side: int) -> None:
        self._chosen = side
        self.redraw()

    def action_keep(self) -> None:
        if not self._is_writing:
            self.dismiss(self._entries[self._chosen])

    def action_close(self) -> None:
        if self._is_writing:
            self.session.runner.stop()
        else:
            self.dismiss()


def _tokens_of(entry: Entry, store: Store) -> list[Token]:
    return store.tokens(entry)
