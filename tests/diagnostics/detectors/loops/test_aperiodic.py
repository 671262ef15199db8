"""Loops with no period, and the lists that have as few words."""

import itertools
import random

import pytest

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.reply.truncation import least_tokens
from tokenglass.engine import Message

OPENING = "The bridge was closed for repairs in the spring, and the ferry took its place. "


def drawn(words, gaps=(" ",), cases=(str,), count=130):
    draw = random.Random(1).choice
    return OPENING + "".join(draw(cases)(draw(words.split("/"))) + draw(gaps) for _ in range(count))


def grouped(words, inside, between):
    draw = random.Random(1)
    groups = (inside.join(draw.choices(words.split("/"), k=draw.randint(3, 6))) for _ in range(30))
    return OPENING + between.join(group.capitalize() if "." in between else group for group in groups)


def stammered(sentence, space=" "):
    draw = random.Random(1)
    words = sentence.split()
    said = []
    while words:
        length = draw.randint(1, 3)
        phrase = words[:length]
        words = words[length:]
        said += phrase * draw.randint(1, 4)
    return space.join(said)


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
    "a Finnish stammer": stammered(
        "silta suljettiin keväällä korjausta varten ja lautta tuli sen tilalle kunnes työ saatiin syksyllä valmiiksi "
        "minkä jälkeen autot pääsivät taas joen yli kuten ennenkin"
    ),
    "a Chinese stammer": stammered(
        "大桥 春天 关闭 维修 渡船 代替 它 运送 行人 直到 秋天 工程 结束 汽车 才 能 再次 过河 " * 2, ""
    ),
    "a Hindi stammer": stammered(
        "वसंत में पुल मरम्मत के लिए बंद था और नाव ने उसकी जगह ली जब तक काम पूरा नहीं हुआ फिर गाड़ियाँ नदी पार करने लगीं"
    ),
    "blanks with stray marks": drawn("/" * 20 + ".", (" ", "  \n", "\t"), count=400),
    "within JSON": drawn("name/type/null/value", ('": "', '",\n  "', "_", " ", '" "', ":: "), CASES),
    "no case": drawn("강물/나룻배/다리/정말", (" ", ", ", ". ", "! ", "... ")),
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
    "a night sky": drawn("/" * 20 + "*", ("  ",) * 30 + ("\n",), count=400) + "*",
    "strokes": "".join(f"The {name} roll: {drawn('r/l', count=16)[len(OPENING) :]}\n" for name in OPENING.split()),
    "a tune": OPENING + "do do sol sol la la sol fa fa mi mi re re do sol sol fa fa mi mi re sol sol fa fa mi mi re "
    "mi re do re mi mi mi re re re mi sol sol mi re do re mi mi mi mi re re mi re do",
    "pairs of words": " ".join(f"{word} {word}" for word in (OPENING * 2).replace("the", "").split() if len(word) > 3),
    "names in three cases": "".join(
        f'class {a.title()}{b.title()}:\n    {a.upper()}_{b.upper()} = "{a}_{b}"\n    {a}: {a.title()}\n'
        for a, b in itertools.permutations(("user", "role", "team", "plan"), 2)
    ),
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
