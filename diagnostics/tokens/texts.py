"""The texts that probes and benchmarks feed a model."""

import random
import re
from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenglass.engine.worker.lab import Vocab

PROSE = files("tokenglass.diagnostics.tokens").joinpath("corpus.txt").read_text(encoding="utf-8")

# What a tokenizer and its decoder must bring back unchanged.
SCRIPTS = {
    "English": "The latest news, in 3 parts: don't panic!",
    "accents": "Déjà vu à Zürich, São Paulo, Łódź, Ħal Ġargħur và Hà Nội",
    "Greek and Cyrillic": "Καλημέρα κόσμε. Привет, мир!",
    "Arabic and Hebrew": "مرحبا بالعالم שלום עולם",
    "Hindi and Thai": "नमस्ते दुनिया สวัสดีชาวโลก",
    "Japanese": "埼玉県は関東地方にあります。",
    "Chinese and Korean": "今天天气很好。안녕하세요",
    "emoji": "Done ✅ 🙂 👍🏽 👩‍👩‍👧 🇯🇵",
    "whitespace": "a  b\tc\n\n    d \n",
    "code": "if (x[0] != y) {\n\treturn -1.5e3; // <ok>\n}",
    "long pieces": "=" * 80 + "\n" + " " * 70 + "end",
}
# Where pre-tokenizers differ from each other.
AWKWARD = {
    "digits": "In 1987, 1234567 + 0.25 = 12,345.6; call 555-0199 on 2024-03-09 at 10:45.",
    "spaced digits": "a  1 b   22\n  333\n\n4444\t5 ½ ٣٤",
    "contractions": "I'm sure it's John's; THEY'RE not, we'll see. 'Tis 'quoted' (you'd've).",
    "indented code": "def f(x):\n    if x:\n        return [y['k'] for y in x]\n\n\n\t# done\r\n}\n",
    "names": "getElementById(HTTPServer.userID) snake_case_name kebab-case $var @home #tag a/b/c.txt",
    "punctuation": 'Wait... what?! "Yes" -- (no) [maybe] {so}; <b>x</b> a+=b; https://example.org/?q=1&r=2',
    "runs of space": "one  two   three    four \n \n  five\u00a0six   ",
}

_SENTENCE_BREAK = re.compile(r"(?<=\.)(?=\s)")
_WHOLE_WORD = re.compile(rb" [a-z]{3,}")
_SEARCHED_TOKENS = 20000  # from the start of a vocabulary, for whole words


def prose_tokens(vocab: "Vocab", count: int, skip: int = 0) -> list[int]:
    """`count` tokens of English, after `skip` sentences. Past the end of the corpus, its sentences recur shuffled."""
    sentences = _SENTENCE_BREAK.split(PROSE.strip())
    tokens = [vocab.bos] if vocab.add_bos and vocab.bos >= 0 else []
    tokens += vocab.encode("".join(sentences[skip:]).lstrip())
    shuffler = random.Random(0)
    while len(tokens) < count:
        shuffled = shuffler.sample(sentences, len(sentences))
        tokens += vocab.encode("".join(shuffled))
    return tokens[:count]


def random_words(vocab: "Vocab", count: int, seed: int) -> list[int]:
    """Distinct whole-word tokens in an order that nothing but copying can predict.

    A vocabulary with too few of those gives any of its tokens instead.
    """
    searched = range(min(vocab.size, _SEARCHED_TOKENS))
    words = [token for token in searched if _WHOLE_WORD.fullmatch(vocab.bytes_of(token))]
    chooser = random.Random(seed)
    if len(words) < count:
        return chooser.choices(range(vocab.size), k=count)
    return chooser.sample(words, count)
