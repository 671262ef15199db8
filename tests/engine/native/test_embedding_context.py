import numpy as np
import pytest

from support import cli


@pytest.mark.parametrize("size", [("-b", 65), ("-c", 301)], ids=["batch", "chunk"])
def test_a_batch_need_not_be_a_multiple_of_its_sequences(minilm, tmp_path, size):
    file = tmp_path / "text.txt"
    file.write_text("A short text.")

    def vector(*flags):
        output = tmp_path / "vectors.npy"
        result = cli("embed", "-m", minilm, "-t", 1, *flags, "-o", output, file)
        assert result.returncode == 0, result.stderr
        return np.load(output)

    assert vector(*size) == pytest.approx(vector(), abs=1e-5)
