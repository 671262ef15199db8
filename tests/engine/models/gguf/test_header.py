import random
import shutil
import struct

import gguf
import pytest

from tokenglass.configs.errors import InputError
from tokenglass.engine.models.gguf.cursor import Array
from tokenglass.engine.models.gguf.header import read_header


def start(version=3, tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def test_agrees_with_the_reference_reader(write_gguf):
    path = write_gguf()
    header = read_header(path)
    assert [(t.name, t.shape, t.type, t.offset, t.nbytes) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors
    ]
    assert (header.name, header.quantisation, header.parameters) == ("tiny", "Q8_0", 320)
    assert (header.get("context_length"), header.get("attention.head_count"), header.get("x", 7)) == (128, [2, 4], 7)
    tokens = header.metadata["tokenizer.ggml.tokens"]
    assert len(tokens) == 300
    assert tokens.read()[:2] == ["\ufffd", "é0"]
    assert header.metadata["tokenizer.ggml.scores"].read() == [0.5] * 300


def test_vocabulary_only_files(shared_data):
    for path in (shared_data / "vocab").glob("*.gguf"):
        header = read_header(path)
        assert header.tensors == []
        assert isinstance(header.metadata["tokenizer.ggml.tokens"], Array)


def test_any_part_names_a_split_model(write_gguf, tmp_path, refusal):
    write_gguf(split_max_tensors=1)
    first, second = sorted(tmp_path.glob("tiny-*.gguf"))
    header = read_header(second)
    assert (header.path, header.files) == (first, [first, second])
    assert header.size == first.stat().st_size + second.stat().st_size
    assert [tensor.file for tensor in header.tensors] == [first, second]
    renamed = second.rename(tmp_path / "renamed.gguf")
    assert refusal(read_header, first) == f"part 2 of 2 is missing: {second}"
    assert "one of 2 parts" in refusal(read_header, renamed)


def test_fingerprint_follows_the_weights_not_the_name(write_gguf, tmp_path):
    path = write_gguf()
    copy = tmp_path / "copy.gguf"
    shutil.copy(path, copy)
    assert read_header(copy).fingerprint == read_header(path).fingerprint
    copy.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert read_header(copy).fingerprint != read_header(path).fingerprint


def test_a_newer_tensor_type_is_accepted(write_gguf):
    path = write_gguf()
    info = b"first" + struct.pack("<IQQ", 2, 64, 4)
    path.write_bytes(path.read_bytes().replace(info + b"\x08", info + b"\xc8"))
    first, second = read_header(path).tensors
    assert (first.type, first.nbytes) == ("TYPE_200", second.offset - first.offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"plain text", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"GGUF\x03", "expected at least 8 bytes, found 5"),
        (start(version=9), "version 9"),
        (start(version=3 << 24), "big-endian"),
        (start(tensors=1 << 40), "claims 1,099,511,627,776 tensors"),
        (start(keys=1 << 40), "metadata keys"),
        (start(keys=1) + struct.pack("<Q", 1 << 62), "damaged"),
        (start(keys=1) + struct.pack("<QIIQ", 0, 9, 8, 1 << 50), "items in an array"),
        (start(), "not a model"),
    ],
)
def test_bad_files_are_named(tmp_path, refusal, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    assert message in refusal(read_header, tmp_path / "bad.gguf")


def test_missing_directory_and_truncated(write_gguf, tmp_path, refusal):
    assert "no such file" in refusal(read_header, tmp_path / "absent.gguf")
    assert "is a directory" in refusal(read_header, tmp_path)
    path = write_gguf()
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    assert f"expected {len(whole):,} bytes, found {len(whole) - 10:,}" in refusal(read_header, path)
    for size in range(4, len(whole), 13):
        path.write_bytes(whole[:size])
        assert "truncated" in refusal(read_header, path)


def test_corruption_gives_a_sound_header_or_an_input_error(write_gguf):
    path = write_gguf()
    whole = path.read_bytes()
    rng = random.Random(0)
    outcomes = set()
    places = [*range(260), *range(len(whole) - 660, len(whole) - 540)]  # the keys and the tensor table
    for _ in range(600):
        data = bytearray(whole)
        for place in rng.sample(places, rng.randint(1, 3)):
            patch = rng.choice([b"\x00", b"\x09", b"\n", b"\xff" * 8, rng.randbytes(1), rng.randbytes(4)])
            data[place : place + len(patch)] = patch
        path.write_bytes(data)
        try:
            header = read_header(path)
        except InputError as error:
            outcomes.add("refused")
            assert "\n" not in str(error)
            continue
        outcomes.add("read")
        assert header.name and header.quantisation and header.fingerprint
        assert all(tensor.offset + tensor.nbytes <= len(data) for tensor in header.tensors)
        assert all(len(each.read()) == len(each) for each in header.metadata.values() if isinstance(each, Array))
    assert outcomes == {"read", "refused"}
