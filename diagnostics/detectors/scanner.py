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
from tokenglass.diagnostics.detectors.invitation import Invitation
from tokenglass.diagnostics.detectors.loops.aperiodic import AperiodicLoop
from tokenglass.diagnostics.detectors.loops.recurring_phrases import RecurringPhrases
from tokenglass.diagnostics.detectors.loops.repetition import Repetition
from tokenglass.diagnostics.detectors.loops.whitespace import WhitespaceLoop
from tokenglass.diagnostics.detectors.reply.stop_strings import ignored_stop
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker, merge_findings, structural_findings
from tokenglass.diagnostics.detectors.window import CONTEXT_AFTER, CONTEXT_BEFORE, STEP, Detector, Hit, Window
from tokenglass.engine import Request
from tokenglass.engine.text.parser import parse, split

MERGE_GAP = 300  # characters within which evidence of one kind makes one finding
MAX_PER_KIND = 10  # findings; the last one grows to cover the rest

_FENCE = re.compile(
    r"""
    ^[ \t]{0,12} (?: `{3,8} | ~~~(?!~) )
    (?P<can_open> [ -_a-~]{0,60} \r?\n )?   # the rest of an opening line: ASCII without a backtick
    """,
    re.MULTILINE | re.VERBOSE,
)


class Scanner:
    """Finds faults in one reply as it arrives.

    Text is judged in steps at fixed positions, each with a fixed amount of context. So the work per character is
    bounded, and the findings cannot depend on how the text was cut into pieces.
    """

    def __init__(self, special_tokens: Iterable[str] = (), request: Request | None = None) -> None:
        """What `request` asks for, such as a line twenty times, is no finding."""
        self._invitation = Invitation.of(request)
        self.findings: list[Finding] = []  # ordered by start
        self._repetition = Repetition()
        # A detector comes after those that explain it.
        self._detectors: tuple[Detector, ...] = (
            SpecialTokenLeak(special_tokens, self._invitation),
            MarkerLeak(),
            Mojibake(),
            ReplacementChar(),
            self._repetition,
            RecurringPhrases(),
            WhitespaceLoop(),
            AperiodicLoop(),
            MissingSpaces(),
            ScrambledPieces(),
            FewTokenKinds(),
        )
        self._by_kind: dict[str, list[Finding]] = {detector.kind: [] for detector in self._detectors}
        self._fences: list[int] = []
        self._buffer = ""  # the text that is not judged yet, after the context that it needs
        self._buffer_start = 0  # in the reply
        self._scanned = 0  # characters of the reply that have been judged

    @property
    def runaway(self) -> bool:
        """Whether a loop has gone on so long that the reply should be stopped."""
        return self._repetition.runaway and bool(self._by_kind["repetition"])

    def feed(self, text: str) -> list[Finding]:
        """Take the next piece and return the findings it raises. Their `end` moves while the fault continues."""
        self._buffer += text
        return self._scan_while_waiting(STEP + CONTEXT_AFTER)

    def finish(self) -> list[Finding]:
        """Judge the text that was waiting for context, and return the findings it raises."""
        return self._scan_while_waiting(1)

    def _scan_while_waiting(self, characters: int) -> list[Finding]:
        """Judge step after step while at least so many characters wait, and return the new findings."""
        length = self._buffer_start + len(self._buffer)
        if length - self._scanned < characters:
            return []
        raised = []
        while length - self._scanned >= characters:
            window = self._next_window()
            self._note_fences(window)
            for detector in self._detectors:
                for hit in detector.scan(window):
                    if detector.kind == "repetition" and self._was_asked_for(hit, window):
                        continue
                    finding = self._record(detector, hit, window.offset)
                    if finding:
                        raised.append(finding)
            self._scanned = window.offset + window.step_end
        self._trim_buffer()
        return raised

    def _was_asked_for(self, loop: Hit, window: Window) -> bool:
        sample = window.text[max(0, loop.start) : loop.end]
        return self._invitation.allows_repetition(sample, loop.end - loop.start)

    def _next_window(self) -> Window:
        offset = max(0, self._scanned - CONTEXT_BEFORE)
        end = self._scanned + STEP + CONTEXT_AFTER
        text = self._buffer[offset - self._buffer_start : end - self._buffer_start]
        step_start = self._scanned - offset
        step_end = min(step_start + STEP, len(text))
        return Window(text, step_start, step_end, offset, self._fences)

    def _note_fences(self, window: Window) -> None:
        for fence in window.matches(_FENCE):
            block_is_open = len(self._fences) % 2 == 1
            if block_is_open or fence["can_open"]:
                self._fences.append(window.offset + fence.start())

    def _trim_buffer(self) -> None:
        keep_from = max(0, self._scanned - CONTEXT_BEFORE)
        self._buffer = self._buffer[keep_from - self._buffer_start :]
        self._buffer_start = keep_from

    def _record(self, detector: Detector, hit: Hit, offset: int) -> Finding | None:
        """Make a finding of a hit. None if another kind explains it, or if it only extends the last of its kind."""
        start = offset + hit.start
        end = offset + hit.end
        if self._is_explained(detector, start, end):
            return None
        same_kind = self._by_kind[detector.kind]
        if same_kind:
            latest = same_kind[-1]
            if start - latest.end <= MERGE_GAP or len(same_kind) == MAX_PER_KIND:
                latest.end = max(latest.end, end)
                return None
        finding = Finding(detector.kind, start, end, hit.message, detector.cause, detector.advice)
        same_kind.append(finding)
        self.findings.append(finding)
        self.findings.sort(key=lambda finding: finding.start)
        return finding

    def _is_explained(self, detector: Detector, start: int, end: int) -> bool:
        """Whether a finding of a kind that explains this detector's lies within a step of the span."""
        for kind in detector.explained_by:
            if any(other.start < end + STEP and start < other.end + STEP for other in self._by_kind[kind]):
                return True
        return False


def scan_text(
    text: str, special_tokens: Iterable[str] = (), request: Request | None = None, schemas: SchemaChecker | None = None
) -> list[Finding]:
    """The findings in a whole reply, ordered by start.

    `request` is what it answers. With one the text is taken to be the whole reply; without, it may be an excerpt.
    """
    ended = True if request else None
    streamed = scan_stream(text, special_tokens, request)
    parts = parse(text)
    structural = structural_findings(parts, request, ended, schemas=schemas)
    if request:
        answer = split(parts).answer
        structural += ignored_stop(answer, request.settings.stop, offset=max(0, text.rfind(answer)))
    return merge_findings(streamed, structural)


def scan_stream(text: str, special_tokens: Iterable[str] = (), request: Request | None = None) -> list[Finding]:
    """What a Scanner finds in a text, which leaves out all that needs the whole reply."""
    scanner = Scanner(special_tokens, request)
    scanner.feed(text)
    scanner.finish()
    return scanner.findings
