"""The token inspector: a reply's tokens, the facts of the one under the cursor, and what else it could have been."""

from collections.abc import Iterator, Sequence

from textual.app import ComposeResult
from textual.binding import Binding

from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import Alternative, Token
from tokenglass.tui.alternatives import describe_fate, percent
from tokenglass.tui.formatting import ABSENT, counted, figure, hex_bytes, probability_of, show_spaces
from tokenglass.tui.lines import Fragment, KeyHint, Line, bar, fit, line, section_title, side_by_side, styled
from tokenglass.tui.sampling_preview import SelectedToken
from tokenglass.tui.screens.page import Drawing, Page
from tokenglass.tui.session import Session
from tokenglass.tui.widgets import sampling
from tokenglass.tui.widgets.token_map import TokenMap

_RANK_KEYS = "1234567890"  # for the likeliest alternative, the second, and so on

# The facts get a third of the page's width beyond this.
_MIN_FACTS_WIDTH = 24
_FACTS_GROW_FROM_WIDTH = 100
_COLUMN_GAP = 2
# An alternative's text gets a third of the table's width beyond this, and its bar a half.
_MIN_ALTERNATIVES_WIDTH = 52
_MIN_TEXT_WIDTH = 11
_MAX_TEXT_WIDTH = 24
_MAX_BAR_WIDTH = 24


class InspectorPage(Page[tuple[int, Alternative]]):
    """If the user picks an alternative to branch from, the page is dismissed with the token's index and that."""

    BINDINGS = [
        Binding("tab", "move_mark(1)"),
        Binding("shift+tab", "move_mark(-1)"),
        Binding("enter", "branch"),
        Binding("ctrl+t,t", "close"),
        Binding("L", "lens"),
        Binding("ctrl+s,s", "sampling"),
        *[Binding(key, f"mark({rank})") for rank, key in enumerate(_RANK_KEYS)],
    ]
    KEY_HINTS = [
        ("←→↑↓", "move"),
        ("n", "unsure"),
        ("Tab 1-0", "alternative"),
        ("Enter", "branch"),
        ("L", "lens"),
        ("Esc", "back"),
    ]

    def __init__(self, session: Session, entry: Entry, tokens: list[Token]) -> None:
        super().__init__(session)
        self._entry = entry
        self._tokens = tokens
        self._request_starts = {0, *entry.details.get("starts", [])}  # the tokens at which a request's clock began
        self._unit = "Chunk" if all(token.id is None for token in tokens) else "Token"
        self.heading = f"{self._unit}s"
        self._marked_rank: int | None = None  # of the alternative that Enter branches from
        self._token_map = TokenMap(tokens, self.colours, self._cursor_moved)
        self._detail = Drawing(session, self._detail_rows, classes="detail")
        self._sampling = sampling.SamplingBar(session, self._leave_sampling)

    @property
    def _token(self) -> Token:
        return self._tokens[self._token_map.cursor]

    def subheading(self) -> Line:
        """The legend of the tokens' colours."""
        if all(token.logprob is None for token in self._tokens):
            return line(("probabilities are unavailable", self.colours.muted))
        legend: list[Fragment] = [("by the model's own probability  ", self.colours.muted)]
        for band in self.colours.bands:
            label = f" ≥{band.lowest:.0%} " if band.lowest > 0 else " less "
            legend += [(label, band.style), " "]
        return line(*legend)

    def body(self) -> ComposeResult:
        yield self._token_map
        yield self._detail
        yield self._sampling

    def useful_keys(self) -> Sequence[KeyHint]:
        return self.KEY_HINTS if self._detail.display else list(sampling.KEY_HINTS.items())[:-1]

    def action_sampling(self) -> None:
        """Show what other sampling would do to the token under the cursor, in the place of its facts."""
        self._detail.display = False
        self._sampling.open(self._entry, SelectedToken(self._entry, self._tokens, self._token_map.cursor))
        self.redraw()

    def _leave_sampling(self, _typed: str) -> None:
        self._detail.display = True
        self._token_map.focus()
        if self._sampling.selected:
            self._token_map.move_cursor(self._sampling.selected.index)
        self.redraw()

    def _cursor_moved(self) -> None:
        self._marked_rank = None
        self._detail.redraw()

    def _detail_rows(self, width: int) -> list[Line]:
        facts_width = _MIN_FACTS_WIDTH + max(0, width - _FACTS_GROW_FROM_WIDTH) // 3
        facts = [fit(row, facts_width) for row in self._fact_rows(facts_width)]
        alternatives = self._alternative_rows(width - facts_width - _COLUMN_GAP)
        return side_by_side(facts, alternatives, facts_width + _COLUMN_GAP)

    def _fact_rows(self, width: int) -> Iterator[Line]:
        """The facts of the token under the cursor. One that is empty gets no row."""
        token = self._token
        title = f"{self._unit} {self._token_map.cursor + 1:,}"
        yield section_title(title, width, self.colours, note=f"of {len(self._tokens):,}")
        emitted = show_spaces(token.text)
        if token.invalid:
            emitted += " (invalid)"
        facts = {
            "id": figure(token.id, "{}"),
            "piece": token.piece or ABSENT,
            "bytes": hex_bytes(token.raw) or ABSENT,
            "emitted": emitted,
            "waiting": hex_bytes(token.pending),
            "held": show_spaces(token.held),
            "chance": percent(probability_of(token.logprob)),
            "entropy": figure(token.entropy, "{:.2f} nats"),
            "grammar": "" if token.masked is None else f"cut {percent(token.masked)}",
            "allowed": "" if token.allowed is None else counted(token.allowed, "token"),
            "latency": self._latency(self._token_map.cursor),
            "origin": _origin(token),
        }
        for name, value in facts.items():
            if value:
                yield line((f"{name:<9}", self.colours.muted), value)

    def _latency(self, index: int) -> str:
        """The time since the token before, or for the first token of a request, since the request."""
        token = self._tokens[index]
        if _was_picked(token):
            return ABSENT
        if index in self._request_starts:
            return f"{token.time:.1f} ms (1st)"
        return f"{token.time - self._tokens[index - 1].time:.1f} ms"

    def _alternative_rows(self, width: int) -> Iterator[Line]:
        """A table of the likeliest tokens at the cursor's position."""
        colours = self.colours
        yield section_title("Alternatives", width, colours)
        if not self._token.top:
            yield line(("unavailable", colours.muted))
            return
        spare = max(0, width - _MIN_ALTERNATIVES_WIDTH)
        text_width = min(_MAX_TEXT_WIDTH, _MIN_TEXT_WIDTH + spare // 3)
        bar_width = min(_MAX_BAR_WIDTH, spare // 2)
        unnamed_columns = " " * (4 + text_width + bar_width)  # four cells hold the mark, the key and the dot
        yield line((f"{unnamed_columns}{'model':>7}{'drawn':>8}  sampler", colours.muted))
        for rank in range(len(self._token.top)):
            row = self._alternative_row(rank, text_width, bar_width)
            if rank == self._marked_rank:
                row = styled(fit(row, width), colours.highlight)
            yield row

    def _alternative_row(self, rank: int, text_width: int, bar_width: int) -> Line:
        """An alternative's key and text, its probability before and after the samplers, and what they did to it."""
        colours = self.colours
        token = self._token
        alternative = token.top[rank]
        was_drawn = alternative.text == token.text if token.id is None else alternative.id == token.id
        probability = probability_of(alternative.logprob) or 0
        was_cut = alternative.final == 0

        marks = line(
            ("›" if rank == self._marked_rank else " ", colours.accent),
            (_RANK_KEYS[rank % len(_RANK_KEYS)], colours.muted),
            ("● " if was_drawn else "  ", colours.accent),
        )
        text = line((show_spaces(alternative.text), colours.strong if was_drawn else colours.text))
        meter = bar(bar_width, colours, (probability, colours.muted if was_cut else colours.accent))
        figures = line(
            f"{percent(probability):>7}",
            (f"{percent(alternative.final):>8}  ", colours.text if alternative.final else colours.muted),
            (describe_fate(alternative), colours.warn if alternative.final else colours.muted),
        )
        return marks + fit(text, text_width) + meter + figures

    def action_mark(self, rank: int) -> None:
        if rank < len(self._token.top):
            self._marked_rank = rank
            self._detail.redraw()

    def action_move_mark(self, step: int) -> None:
        """Mark the next or the previous alternative. With none marked, that is the first or the last."""
        count = len(self._token.top)
        if count == 0:
            return
        if self._marked_rank is not None:
            self.action_mark((self._marked_rank + step) % count)
        elif step > 0:
            self.action_mark(0)
        else:
            self.action_mark(count - 1)

    def action_branch(self) -> None:
        """Branch from the marked alternative. If none is marked, only mark the first."""
        if self._marked_rank is None:
            self.action_mark(0)
        else:
            self.dismiss((self._token_map.cursor, self._token.top[self._marked_rank]))

    def action_lens(self) -> None:
        from tokenglass.tui.screens.lens import LensPage

        if self.session.live_reply:
            self.notify("A reply is being written. The lens needs the engine.")
        else:
            self.app.push_screen(LensPage(self.session, self._entry, self._tokens, self._token_map.cursor))


def _was_picked(token: Token) -> bool:
    """Whether the user picked it as an alternative. Those are the only tokens with an id but no piece."""
    return token.id is not None and token.piece is None


def _origin(token: Token) -> str:
    """How a token came to be in the reply. Of an endpoint's chunk, that is not known."""
    if token.id is None:
        return ""
    if _was_picked(token):
        return "picked by you"
    if token.forced:
        return "by the budget"
    if token.drafted:
        return "drafted"
    return "sampled"
