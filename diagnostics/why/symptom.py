"""What is wrong with a reply, and whether another reply has the same fault."""

import math
from dataclasses import dataclass
from statistics import fmean

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import OF_THE_EXCHANGE, STRUCTURAL, Finding, kinds_at
from tokenglass.diagnostics.detectors.protocol import GARBLING_FIELDS
from tokenglass.diagnostics.detectors.reply.call_loop import Calls, signature
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.trials import Outcome, Trial
from tokenglass.engine.events import ENDED

# The kinds of symptom that are no detector's finding.
ERROR = "error"  # a server failed or refused
CRASH = "crash"  # the local engine failed
UNLIKELY_TOKENS = "unlikely_tokens"

SERVER_IS_DOWN = "unreachable"  # the `failure` of a trial that could not be sent

_WORDS = {
    "repetition": "loop",
    "replacement_char": "broken character",
    "non_finite": "NaN or infinity",
    "missing_spaces": "lack of spaces",
    UNLIKELY_TOKENS: "run of very unlikely tokens",
}

# A fair draw's surprise exceeds the entropy by 0 on average, with a spread of about 2 nats.
_MOST_MEAN_EXCESS = 2.0
_MOST_EXCESS_OF_ONE_TOKEN = 9.0  # over several tokens, it falls with their square root

_FIRST_SPAN = 128  # characters from a fault's start, in which it is first looked for
_SPARE_ROOM = 1.5  # a trial may be this many times as long as the fault took to show
_LEAST_ROOM = 64  # tokens
_LEAST_ROOM_FOR_A_WHOLE_REPLY = 256
_LEAST_CHARACTERS_PER_TOKEN = 2  # for a reply that came whole, without a count


@dataclass(frozen=True)
class Symptom:
    """The fault to be explained. It is false if the reply shows none."""

    kinds: tuple[str, ...] = ()
    status: int | None = None  # of a server's error
    characters: int = 0  # of the reply, by which the fault shows
    room: int = _LEAST_ROOM  # the tokens that a trial needs
    calls: Calls = ()  # those of a call loop

    @classmethod
    def of(cls, recording: Recording) -> "Symptom":
        kinds = kinds_in(recording)
        tokens = token_count(recording)
        if STRUCTURAL.intersection(kinds):
            calls = signature(recording.calls) if "call_loop" in kinds else ()
            return cls(kinds, room=max(_LEAST_ROOM_FOR_A_WHOLE_REPLY, 2 * tokens), calls=calls)
        characters = _characters_to_show(recording)
        share = characters / len(recording.text) if recording.text else 1
        room = max(_LEAST_ROOM, round(_SPARE_ROOM * share * tokens))
        return cls(kinds, recording.status, characters, room)

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def __str__(self) -> str:
        """A noun to go after "the"."""
        return in_words(self.kinds)

    @property
    def is_error(self) -> bool:
        return self.kinds == (ERROR,)

    @property
    def has_finding(self) -> bool:
        return not {ERROR, CRASH, UNLIKELY_TOKENS}.issuperset(self.kinds)

    @property
    def is_structural(self) -> bool:
        """Whether it lies in a call, in reasoning or in JSON, and so shows only in a reply that ends."""
        return not STRUCTURAL.isdisjoint(self.kinds)

    @property
    def is_beyond_a_working_model(self) -> bool:
        """Whether no model writes such text at usual settings, however weak it is."""
        return not kinds_at("decoding", "computation").isdisjoint(self.kinds)

    def judge(self, reply: Recording) -> Trial:
        """Say whether another reply has this fault, is clean, or shows neither."""
        if reply.failure == SERVER_IS_DOWN:
            return Trial(Outcome.INCONCLUSIVE, "the server is down", reply)
        kinds = kinds_in(reply)
        is_another_error = ERROR in kinds and reply.status != self.status
        has_the_fault = not set(kinds).isdisjoint(self.kinds) and not is_another_error
        if UNLIKELY_TOKENS in self.kinds:  # a longer trial may have a finding as well, such as gibberish
            has_the_fault = _has_unlikely_tokens(reply)
        if self.calls and signature(reply.calls) == self.calls:  # a trial may have reworded the last result
            has_the_fault = True
        if has_the_fault:
            return Trial(Outcome.REPRODUCED, f"the {self} again", reply)
        if reply.error:
            status = f" ({reply.status})" if reply.status else ""
            return Trial(Outcome.INCONCLUSIVE, f"an error{status}", reply)
        if reply.finish_reason == "cancelled":
            return Trial(Outcome.INCONCLUSIVE, "cancelled", reply)
        if self.is_error:
            return Trial(Outcome.CLEAN, "an answer", reply)
        if kinds:
            return Trial(Outcome.INCONCLUSIVE, f"another fault ({in_words(kinds)})", reply)
        if not self._had_room_to_show(reply):
            return Trial(Outcome.INCONCLUSIVE, "too short to tell", reply)
        return Trial(Outcome.CLEAN, "clean", reply)

    def _had_room_to_show(self, reply: Recording) -> bool:
        if reply.finish_reason in ENDED:
            return True
        if self.is_structural:
            return False
        return len(reply.text) >= self.characters or (reply.completion_tokens or 0) >= self.room


def in_words(kinds: tuple[str, ...]) -> str:
    return " and ".join(_WORDS.get(kind, kind.replace("_", " ")) for kind in kinds)


def kinds_in(recording: Recording) -> tuple[str, ...]:
    """The kinds of a reply's findings; or failing those, of whatever else is wrong with it."""
    findings = tuple(dict.fromkeys(finding.kind for finding in _faults_in_the_text(recording)))
    if recording.failure == "crashed" and not recording.remote:
        return (CRASH, *findings)
    if findings:
        return findings
    is_malformed = any(finding.kind == "protocol_violation" for finding in recording.findings)
    if recording.remote and recording.error and not recording.cut_short and not is_malformed:
        return (ERROR,)
    if _has_unlikely_tokens(recording):
        return (UNLIKELY_TOKENS,)
    return ()


def faults_of_the_exchange(recording: Recording) -> list[Finding]:
    """These have their own causes. A server may commit one in every reply, so they must spoil no trial."""
    has_bad_embedding = recording.remote and recording.done is not None and recording.done.non_finite
    kinds = OF_THE_EXCHANGE | {"non_finite"} if has_bad_embedding else OF_THE_EXCHANGE
    return [finding for finding in recording.findings if finding.kind in kinds]


def _faults_in_the_text(recording: Recording) -> list[Finding]:
    """Those in the text as it should have been sent. That ends at a stop string, and is not known if it was garbled."""
    of_the_exchange = faults_of_the_exchange(recording)
    if any(finding.field in GARBLING_FIELDS for finding in of_the_exchange):
        return []
    end = next((finding.start for finding in of_the_exchange if finding.field == "stop"), math.inf)
    return [finding for finding in recording.faults if finding not in of_the_exchange and finding.start <= end]


def token_count(recording: Recording) -> int:
    """The tokens in a reply, with any start that it was given. Where nobody counted them, it errs on the high side."""
    given = len(recording.prompt.prefix_ids) if recording.prompt else 0
    if recording.completion_tokens:
        return given + recording.completion_tokens
    return max(len(recording.tokens), len(recording.text) // _LEAST_CHARACTERS_PER_TOKEN)


def _has_unlikely_tokens(recording: Recording) -> bool:
    """Whether the draws were much less likely than the model's own would be."""
    excesses = [
        -token.logprob - token.entropy
        for token in recording.tokens
        if token.logprob is not None and token.entropy is not None and not token.forced and not token.masked
    ]
    if not excesses:
        return False
    limit = max(_MOST_MEAN_EXCESS, _MOST_EXCESS_OF_ONE_TOKEN / len(excesses) ** 0.5)
    return bool(fmean(excesses) > limit)


def _characters_to_show(recording: Recording) -> int:
    """How much of a reply the detectors need to find its first fault. For a loop, that is several periods."""
    text = recording.text
    faults = _faults_in_the_text(recording)
    if not faults:
        return len(text)
    first = faults[0]
    span = _FIRST_SPAN
    while first.start + span < len(text):
        findings = scan_text(text[: first.start + span])
        if any(finding.kind == first.kind for finding in findings):
            return first.start + span
        span *= 2
    return len(text)
