"""What `inspect` and `diff` say of a file's keys and tensors."""

import numpy as np
import pytest

from support import cli, damage


def test_inspect_has_every_key_and_each_tensors_statistics(tiny, tmp_path):
    path = damage.rewrite(tiny(), tmp_path / "odd.gguf", {"llama.rope.freq_base": 333.0, "a.note": "\x1b[2J[b]"})
    weights = damage.tensor(path, "blk.1.ffn_up.weight").view("f")
    weights[3, 3] = np.inf
    shown = cli("inspect", path).stdout
    assert all(text in shown for text in ("llama.rope.freq_base", "333.0", "␛[2J[b]", "<|im_start|>{{"))
    (found,) = (each for each in cli("inspect", path, "--json").json["tensors"] if each["non_finite"])
    finite = weights[np.isfinite(weights)]
    assert (found["name"], found["type"], found["non_finite"]) == ("blk.1.ffn_up.weight", "F32", 1)
    assert [found["rms"], found["max"]] == pytest.approx([np.sqrt(np.mean(finite**2)), finite.max()], rel=1e-3)


def test_diff_begins_with_the_keys_and_tensors_that_differ(tiny, tmp_path):
    same = damage.rewrite(tiny(), tmp_path / "same.gguf")
    other = damage.rewrite(tiny(), tmp_path / "other.gguf", {"llama.rope.freq_base": 333.0})
    damage.tensor(other, "blk.2.attn_v.weight").view("f")[:] *= -1
    files = cli("diff", same, other, "--tokens", 20, "--json").json["files"]
    assert files["keys"] == [{"key": "llama.rope.freq_base", "a": None, "b": 333.0}]
    assert [(each["name"], "other values" in each["b"]) for each in files["tensors"]] == [("blk.2.attn_v.weight", True)]
    shown = cli("diff", same, tiny(), "--tokens", 20).stdout
    assert shown.startswith("No key differs.\nNo tensor differs.") and "within the limits of" in shown
