"""The original checkpoint shows whether quantisation tipped a guess."""

from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses import LocalModel, examine
from tokenglass.engine import Engine, Message, Request, ignore
from tokenglass.engine.models.sources.stores import STARTER


def results_by_guess(model, **values):
    with Engine(model=str(model), threads=1, context=256, temperature=0, max_tokens=8, raw=True, **values) as engine:
        request = Request([Message("user", "The novel Middlemarch was written by")], engine.settings)
        recording = record(engine, Recording(request=request))
        local = LocalModel(engine, Request([], engine.settings, prompt_ids=recording.prompt.ids))
        return {guess.text: guess.reference for guess in examine(recording, ignore, local=local, original=STARTER)}


def test_the_original_would_not_make_one_guess_of_a_small_file_and_would_make_another(starter_q4):
    results = results_by_guess(starter_q4)
    assert {text: result.outcome for text, result in results.items()} == {"English": "same", "John Milton": "tipped"}


def test_an_original_that_cannot_share_the_set_up_is_not_compared(starter_q4):
    results = results_by_guess(starter_q4, rope_freq_base=90_000)
    assert {(result.outcome, result.probability) for result in results.values()} == {("not_tested", None)}
