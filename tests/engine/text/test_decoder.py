import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenglass.diagnostics.tokens.ids import decode_as_stream
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.text.decoder import StreamDecoder


@pytest.fixture(scope="module", params=["bert-bge", "deepseek-coder", "gpt-2", "llama-spm"])
def vocabulary(request, shared_data):
    path = shared_data / "vocab" / f"{request.param}.gguf"
    with Vocab.open(path) as vocab:
        yield path, vocab


def test_every_reference_case_tokenises_and_comes_back(vocabulary):
    path, vocab = vocabulary
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[: len(texts)]
    assert len(texts) == 46
    for text, line in zip(texts, lines, strict=True):
        assert vocab.encode(text) == list(map(int, line.split()))
        if "bert" not in path.name:  # WordPiece folds case and spaces
            assert decode_as_stream(vocab, vocab.encode(text)) == text


@settings(max_examples=150)
@given(data=st.data())
def test_the_joined_stream_equals_one_shot_decoding(vocabulary, data):
    _, vocab = vocabulary
    ids = data.draw(st.lists(st.integers(0, 300) | st.integers(0, vocab.size - 1), max_size=30))
    ids += vocab.encode(data.draw(st.text(max_size=12)))
    decoder = StreamDecoder()
    joined = "".join(decoder.push(vocab.bytes_of(token)) for token in ids) + decoder.flush()
    assert joined == b"".join(map(vocab.bytes_of, ids)).decode(errors="replace")
    assert joined.replace(" ", "") == vocab.decode(ids).replace(" ", "")


@given(st.lists(st.text("abé", max_size=3)), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_a_stop_string_however_it_is_cut(pieces, stops):
    decoder = StreamDecoder(stops)
    whole = "".join(pieces)
    text = "".join(decoder.push(bytes([byte])) for byte in whole.encode()) + decoder.flush()
    assert not any(stop in text for stop in stops)
    assert whole[len(text) :].startswith(tuple(stops)) if decoder.stopped else text == whole
    assert whole.startswith(text)


def test_a_character_waits_until_it_is_whole():
    decoder = StreamDecoder()
    assert [(decoder.push(bytes([byte])), decoder.pending.hex()) for byte in "埼".encode()] == [
        ("", "e5"),
        ("", "e59f"),
        ("埼", ""),
    ]


def test_invalid_bytes_show_once_and_a_real_replacement_character_is_valid():
    decoder = StreamDecoder()
    assert (decoder.push(b"\xe5\x9f") + decoder.push(b"a"), decoder.invalid) == ("\ufffda", True)
    assert (decoder.push("\ufffd".encode()), decoder.invalid) == ("\ufffd", False)


def test_no_long_piece_is_dropped(starter):
    with Vocab.open(starter) as vocab:
        lengths = [len(vocab.bytes_of(token)) for token in range(vocab.size)]
    assert min(lengths) > 0
    assert sum(length > 32 for length in lengths) == 47
