"""The texts that probes and benchmarks feed a model."""

import random
import re
from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenglass.engine.worker.lab import Vocab

PROSE = files("tokenglass.diagnostics.tokens").joinpath("corpus.txt").read_text(encoding="utf-8")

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


def prose_tokens(vocab: "Vocab", count: int, skip: int = 0) -> list[int]:
    """`count` tokens of English, after `skip` sentences. Past the end of the corpus, its sentences recur shuffled."""
    sentences = re.split(r"(?<=\.)(?=\s)", PROSE.strip())
    tokens = [vocab.bos] if vocab.add_bos and vocab.bos >= 0 else []
    tokens += vocab.encode("".join(sentences[skip:]).lstrip())
    shuffler = random.Random(0)
    while len(tokens) < count:
        tokens += vocab.encode("".join(shuffler.sample(sentences, len(sentences))))
    return tokens[:count]


def random_words(vocab: "Vocab", count: int, seed: int) -> list[int]:
    """Distinct whole-word tokens in an order that nothing but copying can predict."""
    pool = [token for token in range(min(vocab.size, 20000)) if re.fullmatch(rb" [a-z]{3,}", vocab.bytes_of(token))]
    chooser = random.Random(seed)
    return chooser.sample(pool, count) if len(pool) >= count else chooser.choices(range(vocab.size), k=count)
