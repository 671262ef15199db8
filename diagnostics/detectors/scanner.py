"""Runs the detectors over a stream and merges their evidence into findings."""

import re
from collections.abc import Iterable

from tokenglass.diagnostics.detectors.encoding.marker_leak import MarkerLeak
from tokenglass.diagnostics.detectors.encoding.missing_spaces import MissingSpaces
from tokenglass.diagnostics.detectors.encoding.mojibake import Mojibake
from tokenglass.diagnostics.detectors.encoding.replacement_char import ReplacementChar
from tokenglass.diagnostics.detectors.encoding.special_token_leak import SpecialTokenLeak
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.gibberish.few_token_kinds import FewTokenKinds
from tokenglass.diagnostics.detectors.gibberish.scrambled_pieces import ScrambledPieces
from tokenglass.diagnostics.detectors.loops.aperiodic import AperiodicLoop
from tokenglass.diagnostics.detectors.loops.recurring_phrases import RecurringPhrases
from tokenglass.diagnostics.detectors.loops.repetition import Repetition
from tokenglass.diagnostics.detectors.reply.structure import Schemas, judge, merged
from tokenglass.diagnostics.detectors.window import AHEAD, BEHIND, STEP, Detector, Window
from tokenglass.engine import Request
from tokenglass.engine.text.parser import parse

MERGE_GAP = 300
MAX_PER_KIND = 10

_FENCE = re.compile(r"^[ \t]{0,12}(?:`{3,8}|~~~(?!~))(?P<opens>[ -_a-~]{0,60}\r?\n)?", re.MULTILINE)


class Scanner:
    """Finds faults in one reply as it arrives.

    Text is judged in steps at fixed positions, each with a fixed amount of context. So the work per character is
    bounded, and the findings cannot depend on how the text was cut into pieces.
    """

    def __init__(self, special_tokens: Iterable[str] = ()) -> None:
        self._repetition = Repetition()
        # A detector comes after those that explain it.
        self._detectors: tuple[Detector, ...] = (
            SpecialTokenLeak(special_tokens),
            MarkerLeak(),
            Mojibake(),
            ReplacementChar(),
            self._repetition,
            RecurringPhrases(),
            AperiodicLoop(),
            MissingSpaces(),
            ScrambledPieces(),
            FewTokenKinds(),
        )
        self._by_kind: dict[str, list[Finding]] = {detector.kind: [] for detector in self._detectors}
        self._fences: list[int] = []
        self._buffer = ""
        self._buffer_start = 0
        self._scanned = 0
        self.findings: list[Finding] = []

    @property
    def runaway(self) -> bool:
        """Whether a loop has gone on so long that the reply should be stopped."""
        return self._repetition.runaway

    def feed(self, text: str) -> list[Finding]:
        """Take the next piece and return the findings it raises. Their `end` moves while the fault continues."""
        self._buffer += text
        return self._advance(STEP + AHEAD)

    def finish(self) -> list[Finding]:
        """Judge the text that was waiting for context, and return the findings it raises."""
        return self._advance(1)

    def _advance(self, needed: int) -> list[Finding]:
        raised: list[Finding] = []
        length = self._buffer_start + len(self._buffer)
        if length - self._scanned < needed:
            return raised
        while length - self._scanned >= needed:
            window = self._next_window()
            for detector in self._detectors:
                for start, end, message in detector.scan(window):
                    if finding := self._record(detector, window.offset + start, window.offset + end, message):
                        raised.append(finding)
        keep = max(0, self._scanned - BEHIND)
        self._buffer, self._buffer_start = self._buffer[keep - self._buffer_start :], keep
        return raised

    def _next_window(self) -> Window:
        offset = max(0, self._scanned - BEHIND)
        lo, first = self._scanned - offset, offset - self._buffer_start
        text = self._buffer[first : first + lo + STEP + AHEAD]
        window = Window(text, lo, min(lo + STEP, len(text)), offset, self._fences)
        for match in window.matches(_FENCE):
            if match["opens"] or len(self._fences) % 2:
                self._fences.append(offset + match.start())
        self._scanned = offset + window.hi
        return window

    def _record(self, detector: Detector, start: int, end: int, message: str) -> Finding | None:
        for kind in detector.explained_by:
            if any(other.start < end + STEP and start < other.end + STEP for other in self._by_kind[kind]):
                return None
        earlier = self._by_kind[detector.kind]
        if earlier and (start - earlier[-1].end <= MERGE_GAP or len(earlier) == MAX_PER_KIND):
            earlier[-1].end = max(earlier[-1].end, end)
            return None
        finding = Finding(detector.kind, start, end, message, detector.cause, detector.advice)
        earlier.append(finding)
        self.findings.append(finding)
        self.findings.sort(key=lambda each: each.start)
        return finding


def scan_text(
    text: str, special_tokens: Iterable[str] = (), request: Request | None = None, schemas: Schemas | None = None
) -> list[Finding]:
    """The findings in a whole reply, ordered by start. `request` is what it answers."""
    return merged(
        scan_stream(text, special_tokens), judge(parse(text), request, True if request else None, schemas=schemas)
    )


def scan_stream(text: str, special_tokens: Iterable[str] = ()) -> list[Finding]:
    """What a Scanner finds in a text, which leaves out all that needs the whole reply."""
    scanner = Scanner(special_tokens)
    scanner.feed(text)
    scanner.finish()
    return scanner.findings
