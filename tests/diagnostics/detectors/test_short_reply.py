"""Short replies that are broken, and ones that only look so."""

import pytest

from tokenglass.diagnostics.detectors.short_reply import is_broken, is_stuck
from tokenglass.engine.events import Token

SENTENCE = "The sea covers most of the planet, and its currents carry warmth from the tropics to the poles."
JUMBLE = "ther ization Mos ingly carp ful Jun ected wid ently, abor ness Prov ities scr ish tow ations"


def words(text):
    return [f" {word}" for word in text.split()]


def tokens(texts):
    return [Token(1, text, text.encode().hex(), text, 1) for text in texts]


@pytest.mark.parametrize(
    ("texts", "stuck"),
    [
        (["!"] * 8, False),
        (words("The sea is") + ["a", "b"] * 12, True),
        (words("It is" + " very" * 6), False),
        (["the " * 10], False),  # a reply that is not streamed comes as one text
        (words("I hope this helps you a lot, my good old friend. " * 7), False),
        (words(JUMBLE), False),
    ],
)
def test_loops_and_gibberish_are_broken(texts, stuck):
    assert is_broken("".join(texts), tokens(texts))
    assert is_stuck(tokens(texts)) == stuck


@pytest.mark.parametrize(
    "texts",
    [
        [],
        ["Red"],
        ["."] * 3,
        words(SENTENCE),
        words("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24"),
        ["A", " million", " is", " ", "1", *"000000", "."],
        words("A googol is a one that is followed by a hundred zeros: 1") + ["0"] * 24,
        words(SENTENCE) + ["\n"] + ["--"] * 10,
        ["", "", "埼", "", "玉", "", "", "県", "は", "", "関", "東", "に", "あ", "る", "。"],
    ],
)
def test_healthy_replies_are_not(texts):
    assert not is_broken("".join(texts), tokens(texts))


@pytest.mark.parametrize(("pieces", "broken"), [(words(SENTENCE * 2), False), ([""] * 30, False), (["!"] * 30, True)])
def test_the_pieces_of_a_streamed_call_are_told_apart_by_their_bytes(pieces, broken):
    call = [Token(None, piece, piece.encode().hex(), "", 1) for piece in pieces]
    assert (is_broken("", call), is_stuck(call)) == (broken, broken)


@pytest.mark.parametrize(
    ("text", "broken"),
    [
        ("Primary Colours\n================", False),
        ("| Colour | Use |\n|--------------------------", False),
        ("| a | b |\n|---|---|---|---|---|---|", False),
        ("| Colour" + " " * 20 + "|", False),
        ("Hello" + "!" * 20, True),
        ("Hello" + "-" * 20, True),
        ("Hello\n" + "!" * 20, True),
        ("=" * 20, True),
    ],
)
def test_markdown_layout_beside_words_is_no_loop(text, broken):
    assert is_broken(text, tokens([text])) == broken
