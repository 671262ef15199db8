"""An embedder uses its original's tokenizer.json, where llama.cpp's WordPiece would give other ids."""

import json
import shutil

import pytest

from tokenglass.engine.embedding import Embedder
from tokenglass.engine.events import Notice
from tokenglass.engine.models.sources import converted, locate
from tokenglass.engine.models.sources.stores import EMBEDDER


@pytest.fixture
def korean(transformers):
    return next(row for row in transformers["embeddings"] if row["text"].startswith("오늘"))


def embedded(model, row, **values):
    """The tokenizer's name, whether the vector is transformers', and the notices."""
    heard = []
    with Embedder(model=str(model), threads=1, **values) as embedder:
        report = embedder.run([row["text"]], listener=heard.append)
    right = report.documents[0].vector @ row["embedding"] > 0.999
    return report.layout.tokenizer, right, [event.text for event in heard if isinstance(event, Notice)]


def test_a_model_that_was_converted_earlier_gets_it_and_keeps_it(minilm, korean, home, tmp_path, monkeypatch):
    models = home / "models"
    models.mkdir()
    for file in (minilm, minilm.with_suffix(".json")):
        shutil.copy2(file, models)
    assert embedded(models / minilm.name, korean) == ("tokenizer.json", True, [])
    assert locate.resolve(EMBEDDER) == models / minilm.name
    assert (models / minilm.name).stat().st_mtime == minilm.stat().st_mtime  # it was not converted again
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "emptied"))
    assert embedded(EMBEDDER, korean) == ("tokenizer.json", True, [])


def test_any_gguf_takes_the_one_beside_it_if_that_has_its_vocabulary(minilm, korean, transformers, tmp_path):
    model = shutil.copy(minilm, tmp_path / "mine.gguf")
    name, right, (notice,) = embedded(model, korean)
    assert (name, right, "tokenizer.json beside the GGUF" in notice) == ("llama.cpp", False, True)
    assert embedded(model, transformers["embeddings"][1]) == ("llama.cpp", True, [])

    table = json.loads(converted.kept_tokenizer(minilm).read_text(encoding="utf-8"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(table))
    assert embedded(model, korean) == ("tokenizer.json", True, [])

    pieces = list(table["model"]["vocab"])
    table["model"]["vocab"] = {piece: at for at, piece in enumerate(pieces[:1000] + pieces[:999:-1])}
    (tmp_path / "tokenizer.json").write_text(json.dumps(table))
    assert embedded(model, korean)[0] == "llama.cpp"
