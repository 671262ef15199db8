"""Holding a reply to its schema, its grammar or its tools, through llguidance."""

import json
import re
from functools import lru_cache

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from tokenglass.configs import InputError, Settings
from tokenglass.engine.events import Prompt
from tokenglass.engine.native.sampler import Mask
from tokenglass.engine.native.vocab import Vocab
from tokenglass.engine.text.grammar import Grammar
from tokenglass.engine.text.parser import opener


class _Tokens:
    """A vocabulary as llguidance asks for one. Only control tokens are special: <tool_call> is often just a word."""

    bos_token_id = None

    def __init__(self, vocab: Vocab) -> None:
        self._vocab, self.end_tokens = vocab, vocab.end_tokens
        if not self.end_tokens:
            raise InputError("this model has no end-of-generation token, which a schema or a grammar needs")
        special = {*vocab.specials.values(), *self.end_tokens}
        self.controls = {vocab.piece(token): token for token in special if vocab.piece(token)}
        self.tokens = [b"\xff" * (token in special) + vocab.bytes_of(token) for token in range(vocab.size)]
        self.eos_token_id = self.end_tokens[0]
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.end_tokens)

    def __call__(self, text: bytes | str) -> list[int]:
        before = self._vocab.encode("\0")  # which keeps off the space that may open a text
        return self._vocab.encode("\0" + (text if isinstance(text, str) else text.decode()))[len(before) :]


_tokens = lru_cache(maxsize=1)(_Tokens)


def _cause(error: str) -> str:
    """llguidance quotes the whole grammar, of which the user wrote only a part."""
    lines = [line.strip() for line in error.splitlines() if line.strip(" ^") and not re.match(r"\s*\d* \|", line)]
    text = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(lines[:2]).partition("<state>")[0])
    return "no text can follow it" if text.startswith("NoExtension") else text[:300]


class Constraint:
    """`openers` are the markers with which the model may begin to reason."""

    def __init__(self, vocab: Vocab, settings: Settings, prompt: Prompt, openers: list[str]) -> None:
        tokens, self._size = _tokens(vocab), vocab.size
        self._name = "the grammar" if settings.grammar else "the schema" if settings.json_schema else "the tools"
        opened = opener(prompt.text or "", prompt.framing) if prompt.thinking else ""
        lark = Grammar(tokens.controls, {*tokens.end_tokens}).reply(settings, prompt.framing, opened, openers)
        grammars = [{"lark_grammar": lark}]
        if settings.grammar:
            try:
                grammars.append({"name": "answer", "lark_grammar": any_to_lark(settings.grammar)})
            except Exception as error:  # its converter raises plain ones
                raise InputError(f"the grammar cannot be read: {_cause(str(error))}") from None
        self._matcher = llguidance.LLMatcher(tokens.tokenizer, json.dumps({"grammars": grammars}), log_level=0)
        self._check()
        if not self._matcher.consume_tokens(prompt.prefix_ids):
            raise InputError(f"the start of this reply does not follow {self._name}")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"{self._name} cannot be enforced: {_cause(self._matcher.get_error())}")

    def mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
