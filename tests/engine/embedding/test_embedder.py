import shutil

import numpy as np
import pytest

from support import posix_only
from tokenglass.engine import InputError
from tokenglass.engine.embedding import Embedder, Options
from tokenglass.engine.events import Notice, Progress

PROSE = " ".join(f"Ship number {number} left the harbour at dawn." for number in range(40))


@pytest.fixture(scope="module")
def shared(threads):
    with Embedder(threads=threads) as embedder:
        yield embedder, embedder.settings


@pytest.fixture
def using(shared, minilm):
    """One worker for every test, to save starting it."""

    def configure(options=None, **values):
        embedder, settings = shared
        embedder.options = options or Options()
        embedder.settings = settings.changed({"model": str(minilm)} | values)
        return embedder

    return configure


def test_matches_transformers(using, transformers):
    reference = transformers["embeddings"]
    vectors = using().embed([row["text"] for row in reference])
    assert min(vector @ row["embedding"] for vector, row in zip(vectors, reference, strict=True)) > 0.999


def test_the_tail_of_a_long_text_counts(using):
    events = []
    report = using().run([PROSE + " Cats purr.", PROSE + " Taxes are due."], listener=events.append)
    first, second = report.documents
    assert report.layout.window == 256 and len(first.chunks) == 2
    assert first.vector @ second.vector < 0.99999
    assert report.tokens == first.tokens + second.tokens + 2 * 4
    last = [event for event in events if isinstance(event, Progress)][-1]
    assert last.done == last.total


@pytest.mark.parametrize("combine", ["weighted", "mean"])
def test_chunks_combine_without_counting_the_overlap(using, combine):
    text = PROSE[:400]
    whole = using().run([text]).documents[0]
    embedder = using(Options(combine=combine, overlap=10), context=32)
    document = embedder.run([text], chunk_vectors=True).documents[0]
    assert document.tokens == whole.tokens and document.chunks[1].start < document.chunks[0].end
    alone = embedder.embed([text[chunk.start : chunk.end] for chunk in document.chunks])
    np.testing.assert_allclose([chunk.vector for chunk in document.chunks], alone, atol=2e-3)
    mean = np.average(alone, axis=0, weights=[c.tokens for c in document.chunks] if combine == "weighted" else None)
    np.testing.assert_allclose(document.vector, mean / np.linalg.norm(mean), atol=2e-3)


@pytest.mark.parametrize(("model", "pooling"), [("minilm", "cls"), ("starter", None), ("starter", "last")])
def test_a_vector_ignores_neighbours_and_earlier_requests(using, request, model, pooling):
    embedder = using(Options(pooling), model=str(request.getfixturevalue(model)))
    alone = embedder.embed("A short text")
    report = embedder.run(["Tigers hunt at night", "A short text", "3.14"])
    assert len(report.batches) == 1 and report.layout.pooling == (pooling or "mean")
    assert report.documents[1].vector @ alone > 0.999 > report.documents[0].vector @ alone
    assert np.array_equal(embedder.embed("A short text"), alone)


def test_more_texts_than_sequences(using):
    report = using(batch=1024).run(["a"] * 260)
    assert [batch.chunks for batch in report.batches] == [256, 4]


def test_special_token_text_stays_text(using):
    assert using().run(["[SEP]"]).documents[0].tokens == 3


def test_bad_texts_do_not_stop_the_others(using):
    documents = using().run(["", " \n", "a\0b", "\ud800", "\u200b", "fine"]).documents
    assert [document.vector is None for document in documents] == [True] * 5 + [False]
    assert "no tokens" in documents[4].error
    with pytest.raises(InputError, match="text 1 is empty"):
        using().embed(["fine", ""])


@pytest.mark.parametrize(
    ("values", "window", "note"),
    [
        ({"ubatch": 16, "batch": 512}, 16, "fits in -ub 16"),
        ({"context": 0}, 512, "tuned on 256"),
        ({"context": 6, "batch": 6}, 6, None),
        ({"batch": 1 << 24}, 256, "both 8192"),
    ],
)
def test_sizes_are_reconciled(using, values, window, note):
    events = []
    report = using(**values).run([PROSE[:150]], listener=events.append)
    assert report.layout.window == window and report.documents[0].error is None
    notes = " ".join(event.text for event in events if isinstance(event, Notice))
    assert note in notes if note else "batch" not in notes


@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        (None, {"context": 513}, "512 positions"),
        (None, {"context": 256, "ubatch": 64}, "-ub 64 cannot hold"),
        (None, {"batch": 2}, "too short"),
        (Options(overlap=200), {}, "--overlap 200"),
    ],
)
def test_sizes_that_cannot_work_are_explained(using, options, values, message):
    with pytest.raises(InputError, match=message):
        using(options, **values).embed("text")


def test_cls_pooling_is_refused_on_a_causal_model(using, starter):
    with pytest.raises(InputError, match="first token"):
        using(Options("cls"), model=str(starter)).embed("text")


@posix_only("a file that can be replaced while it is mapped")
def test_a_replaced_model_file_gives_its_own_vectors(tiny, tmp_path):
    with Embedder(model=str(shutil.copyfile(tiny(), tmp_path / "m.gguf")), threads=1) as embedder:
        before = embedder.embed("a text")
        shutil.copyfile(tiny("gemma4"), tmp_path / "new.gguf").replace(tmp_path / "m.gguf")
        after = embedder.embed("a text")
    with Embedder(model=tiny("gemma4"), threads=1) as embedder:
        assert after @ embedder.embed("a text") > 0.9999 > after @ before
