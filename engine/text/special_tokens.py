"""Keeping the text of a special token, when it stands inside a message, from becoming that token.

A user who types `<|im_end|>` must not end their turn. But the template writes the same text, and the rendered prompt
does not show whose it is. So before rendering, an escape character is put in front of each special token's text in the
messages. It is a character that occurs nowhere else, shown here as ¤:

    <|im_start|>user\\nWhat is ¤<|im_end|>?<|im_end|>

When the prompt is tokenised, the text after an escape is plain text, and the escape itself is left out.
"""

import json
import re
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from tokenglass.engine.markers import any_literal
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.literals import to_json
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Markup, Part

if TYPE_CHECKING:
    from tokenglass.engine.native.vocab import Vocab

_LAST_PRIVATE_USE_CHARACTER = 0x10FFFD


class SpecialTokenEscaper:
    """Escapes the special tokens of one vocabulary, and tokenises text that has such escapes."""

    def __init__(self, vocab: "Vocab") -> None:
        self._vocab = vocab

    @cached_property
    def _any_special(self) -> str:
        return any_literal(self._vocab.specials)

    def choose_escape(self, messages: list[Message], tools: str, template_source: str) -> str:
        """The escape character for this prompt, or "" if no message and no tool holds a special token's text."""
        texts = [tools]
        for message in messages:
            texts += [_searched_text(part) for part in message.parts if not isinstance(part, Markup)]
        outside_text = "\n".join(texts)
        if not re.search(self._any_special, outside_text):
            return ""

        used = set(outside_text + template_source)
        code_point = _LAST_PRIVATE_USE_CHARACTER
        while chr(code_point) in used:
            code_point -= 1
        return chr(code_point)

    def escape_text(self, text: str, escape: str) -> str:
        return re.sub(f"(?={self._any_special})", escape, text)

    def escape_message(self, message: Message, escape: str) -> Message:
        return Message(message.role, [self._escape_part(part, escape) for part in message.parts])

    def _escape_part(self, part: Part, escape: str) -> Part:
        """Markup is the model's own, and is meant to become special tokens."""
        if isinstance(part, Markup | Image):
            return part
        if isinstance(part, ToolCall):
            name = self.escape_text(part.name, escape)
            arguments = self.escape_text(_plain_arguments(part), escape)
            return replace(part, name=name, arguments=arguments)
        return replace(part, text=self.escape_text(part.text, escape))

    def encode(self, text: str, escape: str) -> list[int]:
        """Tokenise a prompt, in which a special token's text is that token unless it follows the escape."""
        if not escape:
            return self._vocab.encode(text, parse_special=True)

        segments = re.split(f"(?<!{escape})({self._any_special})", text)  # plain text and special tokens in turn
        plain_texts = segments[::2]
        specials = [self._vocab.specials[segment] for segment in segments[1::2]]
        ids: list[int] = []
        for previous, plain, following in zip([None, *specials], plain_texts, [*specials, None], strict=True):
            # Some special tokens swallow the whitespace beside them, as they do when llama.cpp splits the text.
            if previous is not None and self._vocab.attribute(previous, "RSTRIP"):
                plain = plain.lstrip()
            if following is not None and self._vocab.attribute(following, "LSTRIP"):
                plain = plain.rstrip()
            ids += self.encode_plain(plain.replace(escape, ""))
            if following is not None:
                ids.append(following)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise text with no special tokens at all.

        llama.cpp matches user-defined tokens even when it is told not to parse special ones, so those are cut in two.
        """
        cuts = []
        for match in re.finditer(self._any_special, text):
            if self._vocab.attribute(self._vocab.specials[match[0]], "USER_DEFINED"):
                cuts.append(match.start() + 1)
        ids = []
        for start, end in pairwise([0, *cuts, len(text)]):
            ids += self._vocab.encode(text[start:end])
        return ids


def restore_escapes(prompt: str, escape: str) -> str:
    """Put the escape character back where the template spelt it out, as it does inside a printed dict or JSON."""
    for quoted in (repr(escape), json.dumps(escape)):
        prompt = prompt.replace(quoted[1:-1], escape)
    return prompt


def _searched_text(part: Part) -> str:
    """All of a part that may reach the prompt."""
    if isinstance(part, ToolCall):
        return f"{part.name} {_plain_arguments(part)}"
    return part.text


def _plain_arguments(call: ToolCall) -> str:
    """A call's arguments without the JSON escapes, such as `\\u003c`, in which a special token's text could hide."""
    return call.arguments if call.values is None else to_json(call.values)
