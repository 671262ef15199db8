"""The logit lens over a reply: a heat map of layers by token, coloured by the rank of the token that was chosen."""

from collections.abc import Iterator

from rich.cells import set_cell_size
from rich.style import Style
from textual.app import ComposeResult
from textual.binding import Binding

from tokenglass.configs import InputError, one_line
from tokenglass.diagnostics.compare.handles import lens
from tokenglass.diagnostics.compare.prediction import Prediction
from tokenglass.diagnostics.traces.replay import recorded_settings
from tokenglass.engine import Backend, Listener
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import Token
from tokenglass.tui.lines import Line, Part, fit, line, quoted, styled
from tokenglass.tui.screens.inquiry import Inquiry
from tokenglass.tui.screens.page import Drawing
from tokenglass.tui.session import Session

_SPAN, _CELL, _DETAIL = 32, 6, 22  # tokens that are computed; columns
_RANKS = (1, 3, 10, 100)  # the worst in each of the theme's bands


class Lens(Inquiry):
    BINDINGS = [Binding("left,h", "step(-1)", priority=True), Binding("right,l", "step(1)", priority=True)]
    KEYS = ("←→", "token"), ("↑↓", "layers"), ("Esc", "stop, or back")
    heading = "Lens"

    def __init__(self, session: Session, entry: Entry, tokens: list[Token], cursor: int) -> None:
        super().__init__(session)
        self._entry, self._all = entry, tokens
        self._first = max(0, min(cursor - _SPAN // 2, len(tokens) - _SPAN))
        self._tokens, self._cursor = tokens[self._first : self._first + _SPAN], cursor - self._first
        self._layers: list[list[Prediction]] = []

    def work(self, backend: Backend, listener: Listener) -> None:
        if backend.remote or any(token.id is None for token in self._all):
            raise InputError("the lens needs a local model: an endpoint does not show its layers")
        recording = self.session.recording_of(self._entry)
        settings = recorded_settings(backend, recording, None, same_file=True)
        assert recording.prompt and recording.prompt.ids
        whole = recording.prompt.ids + (recording.ids or [])  # the reply's tokens end it, however it was resumed
        end = len(whole) - len(self._all) + self._first + len(self._tokens)
        arguments = settings, whole[: end - 1], whole[end - len(self._tokens) : end], 3
        self._layers = backend.call(lens.look, *arguments, listener=listener)

    def _style(self, rank: int) -> Style:
        bands = [style for _, style in self.ink.bands]
        return bands[min(sum(rank > worst for worst in _RANKS), len(bands) - 1)]

    def subheading(self) -> Line:
        legend: list[Part] = [("the chosen token's rank at each layer  ", self.ink.muted)]
        for worst in _RANKS[: len(self.ink.bands) - 1]:
            legend += [(f" {'≤' * (worst > 1)}{worst} ", self._style(worst)), " "]
        legend.append((" more ", self.ink.bands[-1][1]))
        return line(*legend)

    def body(self) -> ComposeResult:
        yield Drawing(self.session, lambda width: [self._header(width - 2)] if self._layers else [], "columns")
        yield from super().body()

    def _shown(self, width: int) -> range:
        count = max(1, min(len(self._tokens), (width - 4 - _DETAIL) // _CELL))
        start = max(0, min(self._cursor - count // 2, len(self._tokens) - count))
        return range(start, start + count)

    def _header(self, width: int) -> Line:
        ink, row = self.ink, line("    ")
        for at in self._shown(width):
            token = self._tokens[at]
            text = one_line(token.text or token.piece or "∅").strip() or "␣"
            label = fit(line(text.rjust(_CELL - 2)), _CELL - 1)
            row += (styled(label, ink.chip + ink.strong) if at == self._cursor else label) + line(" ")
        return row + line((" each layer's guess", ink.muted))

    def _cells(self, predictions: list[Prediction], width: int) -> Iterator[Part]:
        for at in self._shown(width):
            rank = predictions[at].rank or 1
            shown = f"{rank // 1000}k" if rank > 9999 else str(rank)
            yield (
                f"{shown:>{_CELL - 2}} ",
                self._style(rank) + Style(bold=at == self._cursor, underline=at == self._cursor),
            )
            yield " "
        room = (width - 4 - _CELL * len(self._shown(width))) // _DETAIL
        for guess in predictions[self._cursor].top[:room]:
            yield f"{guess.probability:5.0%} ", self.ink.muted
            taken = guess.id == self._tokens[self._cursor].id
            yield set_cell_size(quoted(guess.text), _DETAIL - 7), self.ink.accent if taken else self.ink.text

    def report(self, width: int) -> list[Line]:
        """The last layer comes first: it is the model's real distribution."""
        rows = enumerate(self._layers)
        return [fit(line((f"{layer:>3} ", self.ink.muted), *self._cells(each, width)), width) for layer, each in rows][
            ::-1
        ]

    def action_step(self, step: int) -> None:
        self._cursor = max(0, min(len(self._tokens) - 1, self._cursor + step))
        self.redraw()
