from contextlib import closing

import numpy as np
import pytest

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.layers import LayerSketcher
from tokenglass.engine import ContextFull, InternalError, Settings
from tokenglass.engine.worker.lab import Lab

IDS = list(range(60, 100))


@pytest.fixture
def lab():
    with closing(Lab(lambda event, now=False: None)) as opened:
        yield opened


@pytest.fixture
def settings(tiny):
    return Settings(model=tiny(), threads=1, context=256)


class Uniform:
    name = "a die"

    def logprobs(self, lab, ids, calls=None):
        return ((position, np.full(260, -np.log(260), np.float32)) for position in range(len(ids)))


def test_any_reference_can_be_compared_with_and_is_named(lab, settings):
    own, other = (
        forcing.compare(
            forcing.score(lab, reference, IDS), forcing.run_on_new_context(lab, settings, forcing.steps(IDS, 1))
        )
        for reference in (forcing.LocalReference("itself", settings), Uniform())
    )
    assert [(each.evidence()["reference"], len(each.kl)) for each in (own, other)] == [("itself", 40), ("a die", 40)]
    assert own.mean < 1e-3 and other.mean > 1


def test_comparing_nothing_is_an_error(lab, settings):
    scores = forcing.score(lab, Uniform(), IDS[:8])
    with pytest.raises(InternalError, match="no position was compared with a die"):
        forcing.compare(
            scores, [row for row in forcing.run_on_new_context(lab, settings, forcing.steps(IDS, 8)) if row[0] >= 8]
        )


def test_the_input_check_and_other_readers_share_the_graph(lab, settings):
    seen = []
    with lab.sequence(settings, watch="layers") as sequence:
        sketcher = LayerSketcher(sequence, len(IDS))
        sequence.subscribe(["l_out-1"], lambda name, rows: seen.append((name, rows.shape)))
        (batch,) = sequence.submit(IDS, 1, "prefill")()
        sketcher.store_call(0, len(IDS), 1)
    assert (seen, len(batch.layer_norms), batch.readings[0].matches) == ([("l_out-1", (40, 64))], 4, True)
    assert np.isfinite(sketcher.sketches[:-1]).all()


def test_a_readers_error_is_not_lost_in_the_callback(lab, settings):
    with lab.sequence(settings, read_graph=True) as sequence, pytest.raises(ZeroDivisionError):
        sequence.subscribe(["l_out-1"], lambda *_: 1 / 0)
        sequence.decode(IDS)


def test_what_is_closed_or_full_raises_instead_of_reaching_llama_cpp(lab, settings, tiny):
    with lab.sequence(settings) as sequence, pytest.raises(ContextFull):
        sequence.decode(IDS * 7)
    lab.model(settings.changed(model=tiny("mamba")))
    for use in (lambda: sequence.decode([1]), sequence.logits, sequence.reset, lambda: sequence.vocab.encode("a")):
        with pytest.raises(AttributeError):
            use()
