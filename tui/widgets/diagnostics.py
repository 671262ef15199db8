"""The pane that shows the decode buffers, the embedding path, findings and the native log, live."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

from tokenglass.engine.events import Batch, Token
from tokenglass.tui.lines import ABSENT, Line, Part, figure, fit, hex_bytes, line, probability, quoted, rule
from tokenglass.tui.widgets.canvas import Canvas

SECTIONS = ("buffers", "embeddings", "findings", "log")
_WIDE = 120


class Diagnostics(Canvas):
    """All four sections where there is room for them, otherwise one at a time."""

    section = 0

    def cycle(self) -> None:
        if not self.display:
            self.display, self.section = True, 0
        elif self.size.width >= _WIDE or self.section == len(SECTIONS) - 1:
            self.display = False
        else:
            self.section += 1

    def draw(self, width: int, height: int) -> list[Line]:
        width -= 3
        sections = self._buffers, self._embeddings, self._findings, self._log
        if width + 3 < _WIDE:
            rows = list(sections[self.section](width, height, f"{self.section + 1}/4 · F3"))
        else:
            left, rows = width // 2 + 2, []
            for pair, room in ((sections[:2], height - height // 3 - 1), (sections[2:], height // 3)):
                columns = pair[0](left, room, ""), pair[1](width - left - 3, room, "")
                both = [fit(a, left + 3) + b for a, b, _ in zip_longest(*columns, range(room), fillvalue=())]
                rows += [*both[:room], ()]
        return [line("  ") + row for row in rows]

    def _columns(self, widths: Sequence[int], *parts: Part) -> Line:
        cells = (fit(line(part), width) + line(" ") for part, width in zip(parts, widths, strict=True) if width)
        return tuple(chain.from_iterable(cells))

    def _heading(self, widths: Sequence[int], names: str) -> Line:
        return self._columns(widths, *((name, self.ink.muted) for name in names.split(",")))

    def _buffers(self, width: int, height: int, note: str) -> Iterator[Line]:
        ink, reply = self.ink, self.session.recording
        yield rule("Decode buffers", width, ink, note)
        spare = max(0, width - 61) // 3
        widths = (6, 9 + spare, 11 + spare, 8, 5, 10 + spare, 4) if width >= 60 else (0, 7, 8, 8, 4, width - 32, 0)
        yield self._heading(widths, f"id,piece,{'chunk' if reply and reply.remote else 'bytes'},waiting,held,emitted,p")
        tokens: list[Token] = reply.tokens[-max(1, height - 2) :] if reply else []
        for token in tokens:
            yield self._columns(
                widths,
                (figure(token.id, "{}"), ink.muted),
                ABSENT if token.piece is None else token.piece,
                (hex_bytes(token.raw), ink.muted),
                (hex_bytes(token.pending), ink.warn),
                (quoted(token.held), ink.warn),
                (quoted(token.text), ink.bad if token.invalid else ink.good),
                (figure(probability(token.logprob), "{:.0%}"), ink.muted),
            )

    def _embeddings(self, width: int, height: int, note: str) -> Iterator[Line]:
        ink, reply, loaded = self.ink, self.session.recording, self.session.runner.loaded
        level = ABSENT if not loaded else "prefill and first step" if loaded.watch_ends else loaded.watch
        yield rule("Embedding path", width, ink, f"watch {level} · F6  {note}".strip())
        if loaded and loaded.remote:
            yield line(("Unavailable: an endpoint does not expose its graph.", ink.muted))
            return
        widths = 7, 9, 10, 6, 8, max(4, width - 46)
        yield self._heading(widths, "phase,positions,read,norm,hash,input")
        room = max(1, height - 2)
        batches = reply.batches if reply else []
        if reply and reply.loaded and reply.loaded.watch_ends:  # the later steps were not read
            batches = [batch for batch in batches if batch.readings] or batches
        # The start of the prefill stays in view, and so do its last tiles.
        pinned = batches[:1] + [batch for batch in batches[1:200] if batch.image][::-1][: room // 3][::-1]
        latest = (batch for batch in batches[-room:] if all(batch is not each for each in pinned))
        first, rest = ([row for batch in each for row in self._batch(batch, widths)] for each in (pinned, latest))
        yield from (first := first[: max(1, room // 2)])
        yield from rest[max(0, len(rest) - room + len(first)) :]

    def _batch(self, batch: Batch, widths: Sequence[int]) -> Iterator[Line]:
        ink, last = self.ink, batch.start + len(batch.tokens) - 1
        submitted = (
            (f"tile {batch.image.tile}" if batch.image else batch.phase, ink.muted),
            f"{batch.start}-{last}" if last > batch.start else str(last),
        )
        if not batch.readings:
            yield self._columns(widths, *submitted, ("not read", ink.muted), "", "", "")
        for reading in batch.readings:
            if reading.fault or reading.matches is False:
                verdict = "✗ stale", ink.bad
            else:
                verdict = (
                    ("✓ as made" if batch.image else "✓ own", ink.good) if reading.matches else ("unchecked", ink.muted)
                )
            # llama.cpp's copy of the layer input has values but no shape, so the shape shown is the submitted one.
            shape = "×".join(map(str, reading.shape))
            yield self._columns(
                widths,
                *(submitted if reading.name == "embeddings" else (("", ink.muted), "per layer")),
                f"({shape})" if reading.source == "layer_input" else shape,
                ("NaN", ink.bad) if reading.norm is None else f"{reading.norm:.4g}",
                (reading.fingerprint[:8], ink.muted),
                verdict,
            )
        if norms := batch.layer_norms:
            peak = "not finite" if None in norms else f"largest norm {max(norm or 0 for norm in norms):.4g}"
            yield line((f"  {len(norms)} layers, {peak}", ink.bad if None in norms else ink.muted))

    def _findings(self, width: int, height: int, note: str) -> Iterator[Line]:
        ink, entry = self.ink, self.session.recorded
        findings = entry.details.get("findings", []) if entry else []
        yield rule("Findings", width, ink, note)
        if not findings:
            yield line(("None in this reply." if entry else "No reply yet.", ink.muted))
        for each in findings[-max(1, height - 1) :]:
            span = f" {each['start']}-{each['end']} "
            yield fit(line((each["kind"], ink.bad), (span, ink.muted), each["message"]), width)

    def _log(self, width: int, height: int, note: str) -> Iterator[Line]:
        ink, log = self.ink, self.session.runner.log
        yield rule("Native log", width, ink, f"/log  {note}".strip())
        for entry in list(log)[-max(1, height - 1) :]:
            yield fit(line((entry.text, {"warn": ink.warn, "error": ink.bad}.get(entry.level, ink.muted))), width)
