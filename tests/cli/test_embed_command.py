import numpy as np
import pytest

from support import cli, full_disk, posix_only
from tokenglass.cli import embed
from tokenglass.cli.options import Flags
from tokenglass.engine.embedding import Embedder
from tokenglass.engine.models.sources.stores import EMBEDDER


@pytest.fixture
def model(minilm, threads):
    return "embed", "-m", minilm, "-t", threads


def test_bad_inputs_are_named_and_the_rest_keep_their_indexes(model, tmp_path):
    files = {"a empty": b"", "b good": b"A cat sat. " * 12, "c binary": b"\0\1", "d latin": b"caf\xe9", "e": b"A dog"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    out = tmp_path / ".out.npy"
    result = cli(*model, tmp_path, "-c", 32, "--json", "--chunks", "--compare", "-o", out)
    assert result.returncode == 2 and all(name in result.stderr for name in ("a empty", "c binary", "d latin"))
    good, last = result.json["data"]
    assert (good["index"], good["tokens"], good["chunks"], last["index"]) == (1, 48, 2, 4)
    assert (good["spans"][0]["start"], good["spans"][-1]["end"]) == (0, 132)
    assert [error["index"] for error in result.json["errors"]] == [0, 2, 3]
    assert result.json["usage"]["prompt_tokens"] == 48 + 2 + 3 * 2
    matrix = np.load(out)
    assert matrix.shape == (5, 384) and np.isnan(matrix[0]).all()
    np.testing.assert_allclose(matrix[1], good["embedding"], atol=1e-7)
    assert result.json["similarities"][1][3:] == [None, pytest.approx(matrix[1] @ matrix[4], abs=1e-6)]
    assert result.json["trace"].endswith(".jsonl")


@posix_only("control characters in a name")
def test_the_summary_keeps_names_as_text(model, tmp_path, home):
    file = tmp_path / "\x1b[2J[red]"
    file.write_text("hello")
    result = cli(*model, file, "-", "--compare", "--no-trace", stdin="hello")
    assert result.returncode == 0 and "\x1b" not in result.stdout and "␛[2J[red]" in result.stdout
    assert "1.000  1.000" in result.stdout and not (home / "traces").exists()


def test_the_chat_model_in_the_settings_file_is_not_the_embedder(home):
    (home / "settings.toml").write_text('model = "chat.gguf"\ncontext = 8192\nthreads = 3\n')
    settings = Embedder(embed._settings(Flags({}, [], []))).settings
    assert (settings.model, settings.context, settings.threads) == (EMBEDDER, None, 3)
    config = home / "mine.toml"
    config.write_text('model = "mine.gguf"\ncontext = 64\n')
    settings = embed._settings(Flags({"context": "32"}, [], [config]))
    assert (settings.model, settings.context) == ("mine.gguf", 32)


@pytest.mark.parametrize("texts", [1, 40])  # numpy misses the failure of a write that fits in its buffer
def test_a_full_disk_keeps_the_earlier_vectors_and_fails(model, tmp_path, texts):
    out = tmp_path / "vectors.npy"
    out.write_bytes(b"earlier")
    given = [word for number in range(texts) for word in ("--text", f"text {number}")]
    result = cli(*model, *given, "--no-trace", "-o", out, preexec_fn=full_disk(1000))
    assert (result.returncode, "cannot write" in result.stderr) == (2, True)
    assert (out.read_bytes(), list(tmp_path.iterdir())) == (b"earlier", [out])
