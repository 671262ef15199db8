"""The pane that shows the decode buffers, the embedding path, findings and the native log, live.

The decode buffers are what lies between a sampled token and the text on the screen: bytes that wait for the rest of
their character, and text that is held because it could begin a stop string. The embedding path is what really entered
the model for each micro-batch, checked against the tokens that were submitted.
"""

from collections.abc import Callable, Iterator, Sequence

from rich.style import Style

from tokenglass.engine.events import Batch, InputReading, Loaded, Token
from tokenglass.tui.formatting import ABSENT, figure, hex_bytes, probability_of, show_spaces
from tokenglass.tui.lines import BLANK, Fragment, Line, fit, line, prefixed, section_title, side_by_side, table_row
from tokenglass.tui.widgets.canvas import Canvas

Section = Callable[[int, int, str], Iterator[Line]]  # takes its width, its height and a note for its title

_ALL_SECTIONS_FROM_WIDTH = 120
_ALL_BUFFER_COLUMNS_FROM_WIDTH = 60
_MARGINS = 3  # two cells on the left, and one on the right
_COLUMN_GAP = 3
_BATCHES_SEARCHED_FOR_TILES = 200
_HASH_DIGITS = 8
_HEAD_ROWS = 3  # of a table: its title, what it shows, and its columns
_MAGNITUDE_FROM_WIDTH = 56
_CHECKSUM_FROM_WIDTH = 65
_ITALIC = Style(italic=True)


class DiagnosticsPane(Canvas):
    """Shows all four sections where it is wide enough for them, and otherwise one at a time."""

    _section_index = 0

    @property
    def _sections(self) -> tuple[Section, ...]:
        return self._decode_buffers, self._embedding_path, self._findings, self._native_log

    def cycle(self) -> None:
        """Open the pane, or turn to its next section, or close it when there is no more to see."""
        if not self.display:
            self.display = True
            self._section_index = 0
        elif self.size.width >= _ALL_SECTIONS_FROM_WIDTH or self._section_index == len(self._sections) - 1:
            self.display = False
        else:
            self._section_index += 1

    def draw(self, width: int, height: int) -> list[Line]:
        """Two rows of two sections, of which the lower gets a third of the height; or else the present section."""
        inner_width = width - _MARGINS
        if width >= _ALL_SECTIONS_FROM_WIDTH:
            lower_height = height // 3
            upper_height = height - lower_height - 1
            upper = _two_sections(self._decode_buffers, self._embedding_path, inner_width, upper_height)
            lower = _two_sections(self._findings, self._native_log, inner_width, lower_height)
            rows = [*upper, BLANK, *lower]
        else:
            section = self._sections[self._section_index]
            note = f"{self._section_index + 1}/{len(self._sections)} · F3"
            rows = list(section(inner_width, height, note))
        return prefixed(line("  "), rows)

    def _column_names(self, widths: Sequence[int], *names: str) -> Line:
        muted = self.colours.muted
        return table_row(widths, *[(name, muted) for name in names])

    def _explanation(self, text: str, width: int) -> Line:
        return fit(line((text, self.colours.muted + _ITALIC)), width)

    # Decode buffers

    def _decode_buffers(self, width: int, height: int, note: str) -> Iterator[Line]:
        """A row for each of the latest tokens, with the state of the buffers after it."""
        reply = self.session.recording
        widths = _buffer_column_widths(width)
        raw_name = "chunk" if reply and reply.remote else "bytes"
        yield section_title("Decode buffers", width, self.colours, note)
        yield self._explanation("Part of a character waits; part of a stop string is held.", width)
        yield self._column_names(widths, "id", "piece", raw_name, "waiting", "held", "emitted", "p")
        if reply:
            row_count = max(1, height - _HEAD_ROWS)
            for token in reply.tokens[-row_count:]:
                yield self._token_row(token, widths)

    def _token_row(self, token: Token, widths: Sequence[int]) -> Line:
        """The token, its bytes, what waits in each buffer, the text that came out, and the token's probability."""
        colours = self.colours
        return table_row(
            widths,
            (figure(token.id, "{}"), colours.muted),
            ABSENT if token.piece is None else token.piece,
            (hex_bytes(token.raw), colours.muted),
            (hex_bytes(token.pending), colours.warn),
            (show_spaces(token.held), colours.warn),
            (show_spaces(token.text), colours.bad if token.invalid else colours.good),
            (figure(probability_of(token.logprob), "{:.0%}"), colours.muted),
        )

    # Embedding path

    def _embedding_path(self, width: int, height: int, note: str) -> Iterator[Line]:
        """The rows of a few pinned micro-batches, in at most half of the height, and under them those of the latest."""
        loaded = self.session.runner.loaded
        yield section_title("Embedding path", width, self.colours, f"watch {_watch_level(loaded)} · F6  {note}".strip())
        if loaded and loaded.remote:
            yield line(("Unavailable: an endpoint does not expose its graph.", self.colours.muted))
            return
        widths = _path_column_widths(width)
        yield self._explanation("The vectors that entered the model, as read back from it.", width)
        yield self._column_names(widths, "phase", "positions", "size", "magnitude", "checksum", "check")

        row_count = max(1, height - _HEAD_ROWS)
        batches = self._listed_batches()
        pinned = _pinned_batches(batches, max_tiles=row_count // 3)
        pinned_ids = {id(batch) for batch in pinned}
        latest = [batch for batch in batches[-row_count:] if id(batch) not in pinned_ids]

        pinned_rows = self._batch_rows(pinned, widths)[: max(1, row_count // 2)]
        yield from pinned_rows
        latest_rows = self._batch_rows(latest, widths)
        overflow = len(pinned_rows) + len(latest_rows) - row_count
        yield from latest_rows[max(0, overflow) :]

    def _listed_batches(self) -> list[Batch]:
        """The latest reply's micro-batches. If only its first steps were read from the graph, only those."""
        reply = self.session.recording
        if not reply:
            return []
        if reply.loaded and reply.loaded.watch_ends:
            return [batch for batch in reply.batches if batch.readings] or reply.batches
        return reply.batches

    def _batch_rows(self, batches: list[Batch], widths: Sequence[int]) -> list[Line]:
        """For each micro-batch, a row for each tensor that was read, and one for its layers if those were read."""
        muted = self.colours.muted
        rows = []
        for batch in batches:
            phase = (f"tile {batch.image.tile}" if batch.image else batch.phase, muted)
            positions = _positions(batch)
            if not batch.readings:
                rows.append(table_row(widths, phase, positions, ("not read", muted), "", "", ""))
            for reading in batch.readings:
                columns = self._reading_columns(reading, batch)
                if reading.name == "embeddings":
                    rows.append(table_row(widths, phase, positions, *columns))
                else:
                    rows.append(table_row(widths, ("", muted), "per layer", *columns))
            if batch.layer_norms:
                rows.append(self._layers_row(batch.layer_norms))
        return rows

    def _reading_columns(self, reading: InputReading, batch: Batch) -> list[Fragment]:
        """The shape that was read, its norm, its hash, and whether it is what was submitted."""
        colours = self.colours
        shape = "×".join(map(str, reading.shape))
        # llama.cpp's copy of the layer input has values but no shape, so the one in brackets is what was submitted.
        if reading.source == "layer_input":
            shape = f"({shape})"
        norm: Fragment = ("NaN", colours.bad) if reading.norm is None else f"{reading.norm:.4g}"
        if reading.fault or reading.matches is False:
            verdict = ("✗ not these tokens", colours.bad)
        elif not reading.matches:
            verdict = ("cannot be checked", colours.muted)
        elif batch.image:
            verdict = ("✓ matches the tile", colours.good)
        else:
            verdict = ("✓ matches the file", colours.good)
        return [shape, norm, (reading.fingerprint[:_HASH_DIGITS], colours.muted), verdict]

    def _layers_row(self, norms: list[float | None]) -> Line:
        finite_norms = [norm for norm in norms if norm is not None]
        if len(finite_norms) < len(norms):
            return line((f"  {len(norms)} layers, not finite", self.colours.bad))
        return line((f"  {len(norms)} layers, largest magnitude {max(finite_norms):.4g}", self.colours.muted))

    # Findings and the log

    def _findings(self, width: int, height: int, note: str) -> Iterator[Line]:
        """What the detectors found in the latest reply, each with the span of characters that it covers."""
        colours = self.colours
        entry = self.session.recorded_entry
        findings = entry.details.get("findings", []) if entry else []
        yield section_title("Findings", width, colours, note)
        if not findings:
            yield line(("None in this reply." if entry else "No reply yet.", colours.muted))
        row_count = max(1, height - 1)
        for finding in findings[-row_count:]:
            span = f" {finding['start']}-{finding['end']} "
            yield fit(line((finding["kind"], colours.bad), (span, colours.muted), finding["message"]), width)

    def _native_log(self, width: int, height: int, note: str) -> Iterator[Line]:
        colours = self.colours
        yield section_title("Native log", width, colours, f"/log  {note}".strip())
        row_count = max(1, height - 1)
        for entry in list(self.session.runner.log)[-row_count:]:
            style = colours.for_log_level(entry.level, ordinary=colours.muted)
            yield fit(line((entry.text, style)), width)


def _two_sections(left: Section, right: Section, width: int, height: int) -> list[Line]:
    """Two sections side by side, in exactly `height` rows."""
    left_width = width // 2 + 2
    right_width = width - left_width - _COLUMN_GAP
    rows = side_by_side(left(left_width, height, ""), right(right_width, height, ""), left_width + _COLUMN_GAP)
    padding = [BLANK] * (height - len(rows))
    return rows[:height] + padding


def _buffer_column_widths(width: int) -> tuple[int, ...]:
    """The widths of id, piece, bytes, waiting, held, emitted and p. A narrow section leaves out the first and last."""
    if width < _ALL_BUFFER_COLUMNS_FROM_WIDTH:
        return 0, 7, 8, 8, 4, width - 32, 0
    extra = max(0, width - _ALL_BUFFER_COLUMNS_FROM_WIDTH - 1) // 3  # piece, bytes and emitted share what is spare
    return 6, 9 + extra, 11 + extra, 8, 5, 10 + extra, 4


def _path_column_widths(width: int) -> tuple[int, ...]:
    """The widths of phase, positions, size, magnitude, checksum and check, which takes the rest."""
    widths = (7, 9, 9, 9 if width >= _MAGNITUDE_FROM_WIDTH else 0, _HASH_DIGITS if width >= _CHECKSUM_FROM_WIDTH else 0)
    taken = sum(column + 1 for column in widths if column)
    return *widths, max(4, width - taken)


def _watch_level(loaded: Loaded | None) -> str:
    if not loaded:
        return ABSENT
    return "prefill and first step" if loaded.watch_ends else loaded.watch


def _pinned_batches(batches: list[Batch], max_tiles: int) -> list[Batch]:
    """The micro-batches that stay in view while the reply goes on: the prefill's first, and its last image tiles."""
    tiles = [batch for batch in batches[1:_BATCHES_SEARCHED_FOR_TILES] if batch.image]
    last_tiles = tiles[-max_tiles:] if max_tiles > 0 else []
    return batches[:1] + last_tiles


def _positions(batch: Batch) -> str:
    last = batch.start + len(batch.tokens) - 1
    return f"{batch.start}-{last}" if last > batch.start else str(last)
