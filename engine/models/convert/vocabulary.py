"""A checkpoint's tokenizer as GGUF metadata, and the proof that llama.cpp then gives the same ids."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from tokenglass.configs import MIB, read_text
from tokenglass.engine.models.checkpoint import read_json
from tokenglass.engine.models.convert.plan import Inexact, Metadata
from tokenglass.engine.models.tokenizer_file import TokenizerFile

GPT2_SPLIT = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
LLAMA3_SPLIT = [
    {"type": "Split", "pattern": {"Regex": LLAMA3_PATTERN}, "behavior": "Isolated", "invert": False},
    GPT2_SPLIT | {"use_regex": False},
]
# llama.cpp's name for each pair of pre-tokenizer steps and ignore_merges
PRE_TOKENIZERS = {
    "gpt-2": ([GPT2_SPLIT], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, GPT2_SPLIT], False),
    "llama-bpe": (LLAMA3_SPLIT, True),
    "smaug-bpe": (LLAMA3_SPLIT, False),
}
PROBES = (
    "Hello, world! I'm sure they'll say it's THEIR'S; we've won.",
    " leading,  double   and trailing spaces ",
    "tabs\tand\nnew\n\nlines\r\n    indented\n",
    "1 12 123 1234567 3.14159 2024-01-02 $5.00",
    "def f(x):\n    return {'a': x[0] ** 2}  # <T> a_b::c",
    "Crème brûlée, Größe, mañana, İstanbul, Łódź",
    "Привет, мир! Γειά σου κόσμε",
    "埼玉県について教えて。你好，世界！",
    "مرحبا بالعالم שלום עולם",
    "“quoted” — it’s… 🦙 🚀",
)


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = read_json(folder / "tokenizer.json")
        try:
            self.tokenizer = TokenizerFile(read_text(folder / "tokenizer.json", 256 * MIB))
        except Exception as error:  # tokenizers raises the base class
            raise Inexact(f"its tokenizer.json does not load ({error})") from None
        self.config = read_json(folder / "tokenizer_config.json")
        self.added = self.spec.get("added_tokens", [])
        self.ids = dict(self.spec["model"]["vocab"]) | {token["content"]: token["id"] for token in self.added}

    def metadata(self, architecture: str, size: int) -> Metadata:
        keys = self._wordpiece() if architecture == "bert" else self._byte_level()
        tokens, types = self._tokens(size, wordpiece=architecture == "bert")
        keys = {**keys, "tokens": tokens, "token_type": types, **self._special_ids(size)}
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | self._chat_template()

    def verify(self, gguf: Path) -> None:
        from tokenglass.engine.native.vocab import Vocab

        with Vocab.open(gguf) as vocab:
            for text in (*PROBES, *(f"a {token['content']} b" for token in self.added)):
                if vocab.encode(text, parse_special=True) != self._encode(text):
                    raise Inexact(f"llama.cpp and tokenizers give different ids for {text!r}")

    def _encode(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, parse_special=True, add_special=special)

    def _byte_level(self) -> Metadata:
        model, pre = self.spec["model"], self.spec.get("pre_tokenizer") or {}
        steps = [_settings(step) for step in pre.get("pretokenizers", [pre])]
        affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model.get("type") != "BPE" or affixed or all(step.get("type") != "ByteLevel" for step in steps):
            raise Inexact("its tokenizer is not byte-level BPE")
        if self.spec.get("normalizer") not in (None, {"type": "Sequence", "normalizers": []}):
            raise Inexact("its tokenizer has a normalizer")
        for name, known in PRE_TOKENIZERS.items():
            if known == (steps, model.get("ignore_merges", False)):
                merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
                return {"model": "gpt2", "pre": name, "merges": merges}
        raise Inexact("its pre-tokenizer is not that of GPT-2, SmolLM or Llama 3")

    def _wordpiece(self) -> Metadata:
        model, normalizer = self.spec["model"], self.spec.get("normalizer") or {}
        if model.get("type") != "WordPiece" or model["continuing_subword_prefix"] != "##":
            raise Inexact("its tokenizer is not WordPiece")
        if self.spec.get("pre_tokenizer") != {"type": "BertPreTokenizer"}:
            raise Inexact("its pre-tokenizer is not BERT's")
        wanted = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
        if not wanted.items() <= normalizer.items():
            raise Inexact("its normalizer is not BERT's")
        before, after = self._frame()
        if not before or not after:
            raise Inexact("its tokenizer does not put text between [CLS] and [SEP]")
        lowercase, strip_accents = normalizer["lowercase"], normalizer.get("strip_accents")
        return {
            "model": "bert",
            "pre": "default",
            "normalizer.lowercase": lowercase,
            "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
            "unknown_token_id": self.ids[model["unk_token"]],
            "seperator_token_id": after[0],  # GGUF's spelling
        }

    def _tokens(self, size: int, wordpiece: bool) -> tuple[list[str], list[int]]:
        if max(self.ids.values()) >= size:
            raise Inexact(f"its tokenizer has ids beyond the model's {size:,} embeddings")
        tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED.value] * size
        for text, index in self.ids.items():
            if wordpiece:  # llama.cpp marks the pieces that start a word, not those that continue one
                text = text[2:] if text.startswith("##") and text != "##" else f"▁{text}"
            tokens[index], types[index] = text, TokenType.NORMAL.value
        for token in self.added:
            kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
            tokens[token["id"]], types[token["id"]] = token["content"], kind.value
        if len(set(tokens)) < size:  # llama.cpp would abort
            raise Inexact("its vocabulary repeats a token")
        return tokens, types

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before and after a text."""
        bare, framed = self._encode("a"), self._encode("a", special=True)
        start = framed.index(bare[0])
        before, after = framed[:start], framed[start + len(bare) :]
        if len(before) > 1 or len(after) > 1:
            raise Inexact("its tokenizer adds several tokens at one end of a text")
        return before, after

    def _special_ids(self, size: int) -> Metadata:
        configs = [read_json(self.folder / name) for name in ("generation_config.json", "config.json")]

        def declared(role: str) -> list[int]:
            token = self.config.get(f"{role}_token")
            found = [self.ids.get(token["content"] if isinstance(token, dict) else token)]
            for value in (config.get(f"{role}_token_id") for config in configs):
                found += value if isinstance(value, list) else [value]
            return [index for index in found if isinstance(index, int) and 0 <= index < size]

        before, after = self._frame()
        ends = list(dict.fromkeys(after + declared("eos")))
        if len(ends) > 3:
            raise Inexact(f"it has {len(ends)} end-of-sequence tokens and GGUF holds three")
        keys: Metadata = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
        for roles, ids in (
            (["bos"], before + declared("bos")),
            (["eos", "eot", "eom"], ends),
            (["padding"], declared("pad")),
            (["mask"], declared("mask")),
        ):
            keys |= {f"{role}_token_id": index for role, index in zip(roles, ids, strict=False)}
        return keys

    def _chat_template(self) -> Metadata:
        file = self.folder / "chat_template.jinja"
        template = read_text(file) if file.is_file() else None
        template = template or (self.config | read_json(self.folder / "chat_template.json")).get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        return {"tokenizer.chat_template": str(template)} if template else {}


def _settings(step: dict[str, Any]) -> dict[str, Any]:
    """A pre-tokenizer step with its defaults filled in, less what only affects offsets."""
    defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
    return defaults | {key: value for key, value in step.items() if key != "trim_offsets"}
