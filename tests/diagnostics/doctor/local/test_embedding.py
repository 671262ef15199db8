import shutil
from contextlib import closing

import numpy as np
import pytest

from tokenglass.diagnostics.doctor.local.embedding import FUNCTIONS
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.engine import Settings
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.native.lib import llama
from tokenglass.engine.worker.host import Host


@pytest.fixture
def examine(threads):
    def run(model):
        with closing(Host(lambda *_, **__: None)) as host:
            exam = Exam(host, Settings(model=str(model), threads=threads, context=4096), quick=True)
            return {name.removeprefix("embedding."): check(exam).status for name, check in FUNCTIONS.items()}

    return run


def failures(statuses):
    return {name for name, status in statuses.items() if status == "fail"}


def damaged(model, folder, name, change):
    """A copy of the model in which `change` has rewritten an F32 tensor."""
    copy = shutil.copyfile(model, folder / "damaged.gguf")
    tensor = next(tensor for tensor in read_header(copy).tensors if tensor.name == name)
    values = np.memmap(copy, np.float32, "r+", tensor.offset, tensor.shape[::-1])
    change(values)
    values.flush()
    return copy


def tamper(monkeypatch, change):
    """Have `change` rewrite each batch on its way into llama.cpp."""
    decode = llama.llama_decode
    monkeypatch.setattr(llama, "llama_decode", lambda context, batch: (change(batch), decode(context, batch))[1])


@pytest.mark.parametrize("model", ["minilm", "starter"])
def test_healthy_models_pass(examine, request, model):
    assert set(examine(request.getfixturevalue(model)).values()) == {"pass"}


def test_a_tail_that_is_longer_than_a_chunk(examine, tiny):
    """The tiny model has a token for each byte, so a tail takes more than the 16 tokens of a quick chunk."""
    assert examine(tiny())["tail"] == "pass"


def test_a_nan_weight_fails_only_finite(examine, minilm, tmp_path):
    statuses = examine(damaged(minilm, tmp_path, "blk.5.layer_output_norm.bias", lambda values: values.put(3, np.nan)))
    assert statuses.pop("finite") == "fail" and set(statuses.values()) == {"skip"}


def test_a_zeroed_norm_makes_every_text_alike(examine, minilm, tmp_path):
    model = damaged(minilm, tmp_path, "blk.5.layer_output_norm.weight", lambda values: values.fill(0))
    statuses = examine(model)
    assert failures(statuses) == {"distinct"}
    assert [name for name, status in statuses.items() if status == "pass"] == ["finite"]


def test_damage_at_the_last_position_of_a_batch(examine, minilm, tmp_path):
    model = damaged(minilm, tmp_path, "position_embd.weight", lambda values: values[127].fill(np.nan))
    statuses = examine(model)
    assert "lengths" in failures(statuses)
    assert statuses["finite"] == "pass"


def test_a_full_batch_that_is_computed_wrongly(examine, minilm, monkeypatch):
    def scramble(batch):
        for index in range(batch.n_tokens if batch.n_tokens == 128 else 0):
            batch.token[index] += 1000

    tamper(monkeypatch, scramble)
    assert failures(examine(minilm)) == {"lengths"}


def test_positions_that_run_on_across_texts(examine, minilm, monkeypatch):
    def run_on(batch):
        for index in range(batch.n_tokens):
            batch.pos[index] = index

    tamper(monkeypatch, run_on)
    assert failures(examine(minilm)) == {"batched"}


def test_a_runtime_that_truncates(examine, minilm, monkeypatch):
    def truncate(batch):
        if batch.seq_id[batch.n_tokens - 1][0] == 0:
            batch.n_tokens = min(batch.n_tokens, 64)

    tamper(monkeypatch, truncate)
    assert failures(examine(minilm)) == {"tail"}
