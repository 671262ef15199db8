"""Loops with no period, and the lists that have as few words."""

import random

import pytest

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.truncation import least_tokens
from tokenglass.engine import Message

OPENING = "The bridge was closed for repairs in the spring, and the ferry took its place. "


def drawn(words, gaps=(" ",), cases=(str,), count=130):
    draw = random.Random(1).choice
    return OPENING + "".join(draw(cases)(draw(words.split("/"))) + draw(gaps) for _ in range(count))


def grouped(words, inside, between):
    draw = random.Random(1)
    groups = (inside.join(draw.choices(words.split("/"), k=draw.randint(3, 6))) for _ in range(30))
    return OPENING + between.join(group.capitalize() if "." in between else group for group in groups)


CASES = str.lower, str.title, str.upper
LOOPS = {
    "a stuttering phrase": drawn("we need/we need to/need to/we/to"),
    "case": drawn("river/ferry/bank", cases=CASES),
    "spacing": drawn("river/ferry", (" ", " ", "  ", ", ")),
    "lines and marks": drawn("okay/wait/fine", ("\n", "! ", " ", "\n\n"), CASES),
    "glued": drawn("data/base/row", (" ",) * 6 + ("",), CASES),
    "Russian": drawn("это/и/так/в", (" ", ", ")),
    "Chinese": drawn("我们/这个/就是/的", ("", "", "，")),
    "whole lines": drawn("Wait, let me check./Let me check again./Hmm, let me see./Wait, I see.", ("\n",), count=40),
    "each word twice": "".join(f"{word} " * (2 + len(word) % 3) for word in (OPENING * 2).replace(",", "").split()),
    "unseen blanks": drawn("\u200b/\xa0/\n", ("", " "), count=300),
    "one that recovers": drawn("the/of/and") + OPENING * 2,
}
LISTS = {
    "tosses": grouped("heads/tails", ", ", ". "),
    "moves": grouped("up/down/left/right", ", ", ".\n"),
    "tags": grouped("NOUN/VERB/DET/ADJ", " ", "; "),
    "Morse": grouped("di/dah", "-", " "),
    "truth values": grouped("True/False", " ", ", "),
    "genotypes": drawn("Aa/aa/AA/aA", (", ",)),
    "codons": drawn("ATG/atg/CAG/cag"),
    "columns": grouped("yes /no  ", " ", "\n"),
    "a refrain": OPENING + "Let it go, let it go, oh let it go. " * 2 + "Let it go, let it go, let it go, let it go.",
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_no_period(name):
    assert "repetition" in [finding.kind for finding in scan_text(LOOPS[name])]


@pytest.mark.parametrize("name", LISTS)
def test_a_list_of_few_words(name):
    assert scan_text(LISTS[name]) == []


@pytest.mark.parametrize("text", ["नदी के किनारे एक पुराना गाँव है", "আমি প্রতিদিন সকালে বই পড়ি", "نمی\u200cخواهم بروم"])
def test_a_word_with_combining_marks_may_be_one_token(text):
    assert least_tokens([Message("user", text)]) == len(text.split())
