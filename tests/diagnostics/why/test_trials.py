"""The three outcomes of a trial, and what several trials show."""

import pytest

from support.server import CUT, DONE, Response, chunk, scripted, stream
from tokenglass.diagnostics.doctor.endpoint.prompts import filler
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.subjects.local_trial import generate
from tokenglass.diagnostics.why.symptom import Symptom
from tokenglass.diagnostics.why.trials import Outcome, Tally, Trial, does_better
from tokenglass.engine import Interrupted, Message, Request, Settings, ignore
from tokenglass.engine.events import Done, Token
from tokenglass.engine.remote.endpoint import Endpoint

PARAGRAPH = [f" {word}" for word in filler(150, variant=3)]
LONG_LOOP = stream(*PARAGRAPH * 4)


def reply_of(response):
    with scripted(response) as server, Endpoint(url=server.url, stop_loops=False) as endpoint:
        return generate(endpoint, Request([Message("user", "Go on")], endpoint.settings), Log(ignore))


def cut_at_the_limit(texts):
    return [*map(chunk, texts), chunk(finish="length"), DONE]


@pytest.mark.parametrize(
    ("response", "outcome", "seen"),
    [
        (LONG_LOOP, Outcome.REPRODUCED, "the loop again"),
        (stream("A", " fine", " reply."), Outcome.CLEAN, "clean"),
        (cut_at_the_limit(PARAGRAPH[:140]), Outcome.INCONCLUSIVE, "too short to tell"),
        (stream("TheĠlatestĠnewsĊĊInĠtheĠworld"), Outcome.INCONCLUSIVE, "another fault (marker leak)"),
        (Response({"error": "boom"}, 500), Outcome.INCONCLUSIVE, "an error (500)"),
        ([chunk("A"), CUT], Outcome.INCONCLUSIVE, "an error"),
    ],
)
def test_only_a_reply_that_had_room_for_the_fault_is_clean(response, outcome, seen):
    trial = Symptom.of(reply_of(LONG_LOOP)).judge(reply_of(response))
    assert (trial.outcome, trial.seen) == (outcome, seen)


def test_a_cancelled_trial_ends_the_inquiry(engine):
    class Cancelling(Log):
        def listen(self, event):
            if isinstance(event, Token):
                engine.cancel()

    request = Request([Message("user", "Count.")], engine.settings.changed(ignore_eos=True, max_tokens=500))
    with pytest.raises(Interrupted):
        generate(engine, request, Cancelling(ignore))


def test_a_cancelled_reply_is_not_clean():
    cancelled = Recording(request=Request([], Settings()))
    cancelled.add(Done("cancelled", 1))
    assert Symptom(("repetition",)).judge(cancelled).outcome is Outcome.INCONCLUSIVE


def tally(letters):
    outcomes = {"f": Outcome.REPRODUCED, "c": Outcome.CLEAN, "?": Outcome.INCONCLUSIVE}
    return Tally([Trial(outcomes[letter], letter, reply=None) for letter in letters])


@pytest.mark.parametrize(
    ("changed", "control", "better"),
    [
        ("ccc", "fff", True),
        ("cccccc", "ffffcc", True),
        ("cf", "ff", False),
        ("cc", "ff", False),
        ("ccc", "ffc", False),
        ("c??", "fff", False),
        ("ccc", "ccc", False),
    ],
)
def test_a_change_helps_only_beyond_chance(changed, control, better):
    assert does_better(tally(changed), tally(control)) == better
