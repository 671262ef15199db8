import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenglass.engine import InputError
from tokenglass.engine.embedding.chunker import split
from tokenglass.engine.native.vocab import Vocab

FRAGMENTS = [
    " the",
    "word",
    ". ",
    "。",
    "\n",
    "\n\n",
    "  ",
    "埼玉県",
    "é",
    "e\u0301",
    "👩‍👩‍👧",
    "[SEP]",
    "x" * 70,
    "7,",
    "\t",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), min_size=1, max_size=80).map("".join)


@pytest.fixture(scope="module", params=["starter", "minilm", "bytes"])
def encode(request):
    if request.param == "bytes":
        yield str.encode
    else:
        with Vocab.open(request.getfixturevalue(request.param)) as vocab:
            yield vocab.encode


@given(text=texts, room=st.integers(8, 60), share=st.sampled_from([0, 0, 0.2, 0.5]))
def test_pieces_cover_the_text_once_and_fit(encode, text, room, share):
    overlap = int(room * share)
    pieces = list(split(text, encode, room, overlap))
    assert "".join(text[piece.own_start : piece.end] for piece in pieces) == text
    for piece in pieces:
        assert 0 <= piece.start <= piece.own_start < piece.end
        assert piece.ids == encode(text[piece.start : piece.end])  # of whole characters, so none is cut
        assert piece.tokens == len(encode(text[piece.own_start : piece.end]))
        assert len(piece.ids) <= min(room, piece.tokens + overlap)


def test_prose_keeps_its_tokens_and_is_cut_after_sentences(encode):
    text = " ".join(f"Sentence number {number} says something plain." for number in range(60))
    pieces = list(split(text, encode, 150))
    assert [token for piece in pieces for token in piece.ids] == list(encode(text))
    assert len(pieces) > 2 and all(text[piece.end - 1] == "." and piece.tokens > 75 for piece in pieces[:-1])


def test_overlap_repeats_whole_words(encode):
    text = "alpha beta gamma delta " * 40
    _, *later = split(text, encode, 40, 12)
    assert later
    for piece in later:
        assert piece.start < piece.own_start and text[piece.start] == " "


@pytest.mark.parametrize("unit", ["e\u0301", "👩‍👧", "👍🏽", "今日は晴れです。"])
def test_clusters_and_japanese_sentences_stay_whole(unit):
    ends = [piece.end for piece in split(unit * 50, str.encode, 61)]
    assert len(ends) > 1 and {end % len(unit) for end in ends} == {0}


@pytest.mark.parametrize("unit", ["Some words here. ", "x", " ", "\n", "県"])
def test_work_is_linear(unit):
    read = []
    text = unit * (100_000 // len(unit))
    list(split(text, lambda part: read.append(len(part)) or range(len(part) // 4), 254))
    assert sum(read) < 5 * len(text)


def test_a_character_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match="character at 1"):
        list(split("a😀", str.encode, 3))
