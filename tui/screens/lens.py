"""The logit lens over a reply: a heat map of layers by token, coloured by the rank of the token that was chosen."""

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
from tokenglass.tui.formatting import show_spaces
from tokenglass.tui.lines import Fragment, Line, fit, line, styled
from tokenglass.tui.ranges import clamp, window_around
from tokenglass.tui.screens.job_page import JobPage
from tokenglass.tui.screens.page import Drawing
from tokenglass.tui.session import Session

_COMPUTED_TOKENS = 32  # around the inspector's cursor
_GUESSES_PER_LAYER = 3
_WORST_RANKS = (1, 3, 10, 100)  # in each of the colour scheme's bands but the last
_LARGEST_FULL_RANK = 9999  # a larger one would not fit its column, and is given in thousands

_LAYER_WIDTH = 4
_TOKEN_WIDTH = 6  # a rank of four digits, a space in its colour, and a gap
_GUESS_WIDTH = 22
_GUESS_TEXT_WIDTH = 15


class LensPage(JobPage):
    """A row for each layer and a column for each token. Beside them, each layer's best guesses at the cursor."""

    BINDINGS = [Binding("left,h", "move(-1)", priority=True), Binding("right,l", "move(1)", priority=True)]
    KEY_HINTS = [("←→", "token"), ("↑↓", "layers"), ("Esc", "stop, or back")]
    heading = "Lens"

    def __init__(self, session: Session, entry: Entry, reply_tokens: list[Token], cursor: int) -> None:
        super().__init__(session)
        self._entry = entry
        self._reply_tokens = reply_tokens
        self._computed = window_around(cursor, _COMPUTED_TOKENS, len(reply_tokens))
        self._tokens = reply_tokens[self._computed.start : self._computed.stop]
        self._cursor = cursor - self._computed.start  # an index into `_tokens`
        self._predictions_by_layer: list[list[Prediction]] = []

    def run_job(self, backend: Backend, listener: Listener) -> None:
        """Run the reply through the model again, as far as the last computed token, and read every layer."""
        if backend.remote or any(token.id is None for token in self._reply_tokens):
            raise InputError("the lens needs a local model: an endpoint does not show its layers")
        recording = self.session.recording_of(self._entry)
        settings = recorded_settings(backend, recording, model=None, same_file=True)
        assert recording.prompt and recording.prompt.ids
        ids = recording.prompt.ids + (recording.ids or [])
        reply_start = len(ids) - len(self._reply_tokens)  # the reply's tokens end the ids, however it was resumed
        start = reply_start + self._computed.start
        end = reply_start + self._computed.stop
        input_ids = ids[: end - 1]
        chosen_ids = ids[start:end]
        self._predictions_by_layer = backend.call(
            lens.predictions_by_layer, settings, input_ids, chosen_ids, _GUESSES_PER_LAYER, listener=listener
        )

    def subheading(self) -> Line:
        """The legend of the ranks' colours."""
        legend: list[Fragment] = [("the chosen token's rank at each layer  ", self.colours.muted)]
        for rank in _WORST_RANKS:
            label = " 1 " if rank == 1 else f" ≤{rank} "
            legend += [(label, self._rank_style(rank)), " "]
        legend.append((" more ", self.colours.bands[-1].style))
        return line(*legend)

    def body(self) -> ComposeResult:
        yield Drawing(self.session, self._header_rows, classes="columns")
        yield from super().body()

    def _header_rows(self, width: int) -> list[Line]:
        """The text of each token above its column, once the layers have been read."""
        if not self._predictions_by_layer:
            return []
        colours = self.colours
        row = line(" " * _LAYER_WIDTH)
        for index in self._tokens_in_view(width - 2):  # the width that the pager under it has
            token = self._tokens[index]
            text = one_line(token.text or token.piece or "∅").strip() or "␣"
            label = fit(line(text.rjust(_TOKEN_WIDTH - 2)), _TOKEN_WIDTH - 1)
            if index == self._cursor:
                label = styled(label, colours.highlight + colours.strong)
            row += label + line(" ")
        return [row + line((" each layer's guess", colours.muted))]

    def result_rows(self, width: int) -> list[Line]:
        """A row for each layer. The last layer comes first, because it is the model's real distribution."""
        in_view = self._tokens_in_view(width)
        guess_count = (width - _LAYER_WIDTH - _TOKEN_WIDTH * len(in_view)) // _GUESS_WIDTH
        rows = []
        for layer, predictions in enumerate(self._predictions_by_layer):
            row = line((f"{layer:>{_LAYER_WIDTH - 1}} ", self.colours.muted))
            for index in in_view:
                row += self._rank_cell(predictions[index], under_cursor=index == self._cursor)
            row += self._guesses(predictions[self._cursor], guess_count)
            rows.append(fit(row, width))
        rows.reverse()
        return rows

    def _tokens_in_view(self, width: int) -> range:
        """The tokens around the cursor whose columns fit, with room left for one guess."""
        column_count = max(1, (width - _LAYER_WIDTH - _GUESS_WIDTH) // _TOKEN_WIDTH)
        return window_around(self._cursor, column_count, len(self._tokens))

    def _rank_cell(self, prediction: Prediction, *, under_cursor: bool) -> Line:
        rank = prediction.rank or 1
        text = f"{rank // 1000}k" if rank > _LARGEST_FULL_RANK else str(rank)
        style = self._rank_style(rank) + Style(bold=under_cursor, underline=under_cursor)
        return line((f"{text:>{_TOKEN_WIDTH - 2}} ", style), " ")

    def _rank_style(self, rank: int) -> Style:
        for worst_rank, band in zip(_WORST_RANKS, self.colours.bands, strict=False):
            if rank <= worst_rank:
                return band.style
        return self.colours.bands[-1].style

    def _guesses(self, prediction: Prediction, count: int) -> Line:
        """A layer's likeliest tokens at the cursor. The one that was chosen in the end stands out."""
        colours = self.colours
        chosen_id = self._tokens[self._cursor].id
        fragments: list[Fragment] = []
        for guess in prediction.top[:count]:
            text = set_cell_size(show_spaces(guess.text), _GUESS_TEXT_WIDTH)
            fragments.append((f"{guess.probability:5.0%} ", colours.muted))
            fragments.append((text, colours.accent if guess.id == chosen_id else colours.text))
        return line(*fragments)

    def action_move(self, step: int) -> None:
        self._cursor = clamp(self._cursor + step, 0, len(self._tokens) - 1)
        self.redraw()
