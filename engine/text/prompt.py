"""From messages to the token ids of a prompt that fits the context."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine import structured
from tokenglass.engine.errors import ContextFull
from tokenglass.engine.markers import PLAIN, Framing
from tokenglass.engine.text import template
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.conventions import MEDIA, MEDIA_FOUND, conventions
from tokenglass.engine.text.framing import derive
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.literals import dumped
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Markup, Part, is_apart, opener
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.text.template_file import read_template
from tokenglass.engine.text.tooling import tooling

if TYPE_CHECKING:
    from tokenglass.engine.native.vocab import Vocab

_MARKUP = 8  # about the tokens that a template puts around a message
_REPLY_ROOM = 1024  # tokens kept free for the reply when old turns are dropped; at most a quarter of the context


@dataclass
class Rendered:
    text: str
    ids: list[int]
    dropped: int = 0


def _arguments(call: ToolCall) -> str:
    """Without the escapes in which a control token could hide."""
    return call.arguments if call.values is None else dumped(call.values)


def _said(part: Part) -> str:
    return f"{part.name} {_arguments(part)}" if isinstance(part, ToolCall) else part.text


def _counted(message: Message) -> str:
    return message.content + "".join(call.arguments for call in message.calls if not call.text)


class Prompter:
    """`see` gives the ids that stand for an image."""

    def __init__(
        self, vocab: "Vocab", metadata: dict[str, Any], see: Callable[[Image], list[int]] | None = None
    ) -> None:
        self.vocab, self._see = vocab, see
        self._own = metadata.get("tokenizer.chat_template")
        self._counts: dict[str, int] = {}  # the tokens in each message of the last conversation that was too long

    def source(self, settings: Settings) -> str:
        if settings.template:
            return read_template(Path(settings.template).expanduser(), bool(structured.offered(settings)))
        if not self._own or not isinstance(self._own, str):
            raise InputError("the model has no chat template: use --raw, or give one with --chat-template-file")
        return self._own

    def _shown(self, settings: Settings) -> str:
        return self.source(settings) if settings.template and not settings.raw else str(self._own or "")

    def markers(self, settings: Settings) -> list[str]:
        """The special tokens that structure a chat with this model."""
        source, ends = self._shown(settings), {self.vocab.bos, *self.vocab.end_tokens}
        return [text for text, token in self.vocab.specials.items() if token in ends or text in source]

    def framing(self, settings: Settings) -> Framing:
        if settings.raw:
            return PLAIN
        framing = derive(found := conventions(self._shown(settings)), settings.reasoning_effort)
        return tooling(found).framing(framing, tools) if (tools := structured.offered(settings)) else framing

    def openers(self, settings: Settings, prompt: str) -> list[str]:
        """The markers with which the model may begin to reason after this prompt."""
        framing, source = self.framing(settings), "" if settings.raw else self._shown(settings)
        closed = prompt.rstrip().endswith((*framing.ends.values(), *framing.leads))
        own = [start for start, end in framing.ends.items() if (start, end) in framing.pairs or end in source]
        return [] if closed else own

    def answering(self, question: str, settings: Settings) -> list[int]:
        """The tokens before the first word of an answer that is given without reasoning."""
        settings = settings.changed(thinking="off", raw=False)
        rendered, framing = self.build([Message("user", question)], settings), self.framing(settings)
        rest = framing.ends.get(opener(rendered.text, framing), "")
        rest += "" if rendered.text.endswith(framing.lead) and not rest else framing.lead
        return rendered.ids + (self.vocab.continuation(rest) if rest else [])

    def tails(self, messages: list[Message], settings: Settings, rendered: Rendered) -> list[int]:
        """How many tokens at the end of a prompt the next turn would not share, and how many an edit would not."""
        head = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        kept = messages[:head] + messages[head + rendered.dropped :]
        special, found = set(self.vocab.specials.values()), []
        for other in ([*kept, Message("assistant", "§"), Message("user", "§")], [*kept[:-1], Message("user", "§")]):
            with suppress(InputError):
                common = min(shared(rendered.ids, self.build(other, settings).ids), len(rendered.ids) - 1)
                # Text can merge with what follows it, so the boundary goes back to a control token if one is near.
                near = range(common, max(0, common - 4), -1)
                at = next((at for at in near if rendered.ids[at - 1] in special), common - 1)
                found += [len(rendered.ids) - at] if at > _MARKUP else []
        return found

    def idle_settings(self, settings: Settings, messages: Sequence[Message] = ()) -> list[str]:
        """What to say about prompt settings, and parts of messages, that do nothing here."""
        idle = []
        if settings.special and not settings.raw:
            idle.append("--special has no effect without --raw.")
        if settings.raw:
            if settings.template or settings.thinking != "auto":
                idle.append("--chat-template-file and --thinking have no effect with --raw.")
            if settings.reasoning_effort or settings.chat_template_kwargs:
                idle.append("--reasoning-effort and --chat-template-kwargs have no effect with --raw.")
            if settings.tools:
                idle.append("--tools has no effect with --raw.")
        else:
            idle += (found := conventions(self._shown(settings))).idle(settings)
            if (offered := bool(structured.offered(settings))) or template.uses_tools(messages):
                idle += tooling(found).unshown(offered, messages)
        if any(is_apart(p) for m in messages for p in m.parts) and not conventions(self._shown(settings)).field:
            idle.append("Earlier reasoning is left out: this template has no place for it.")
        return idle

    def _plain(self, text: str) -> list[int]:
        """llama.cpp matches user-defined tokens even when told not to parse special ones, so those are cut in two."""
        found = re.finditer(self._special, text)
        cuts = [m.start() + 1 for m in found if self.vocab.attribute(self.vocab.specials[m[0]], "USER_DEFINED")]
        return [token for a, b in pairwise([0, *cuts, len(text)]) for token in self.vocab.encode(text[a:b])]

    @cached_property
    def _special(self) -> str:
        return "|".join(map(re.escape, sorted(self.vocab.specials, key=len, reverse=True))) or "(?!)"

    def build(self, messages: list[Message], settings: Settings) -> Rendered:
        vocab = self.vocab
        if settings.raw:
            text = "".join(template.marked(m) if m.images else m.content for m in messages)
            encode = partial(vocab.encode, parse_special=True) if settings.special else self._plain
        else:
            text, mark = self._chat(messages, settings)
            encode = partial(self._marked, mark=mark) if mark else partial(vocab.encode, parse_special=True)
        images = {MEDIA.format(image.digest): image for message in messages for image in message.images}
        if lost := [image for marker, image in images.items() if marker not in text or not self._see]:
            raise InputError(f"the chat template leaves out {lost[0].name}" if self._see else "no image can go here")
        ids: list[int] = []
        for piece in filter(None, MEDIA_FOUND.split(text)):
            ids += self._see(images[piece]) if self._see and piece in images else encode(piece)
        text = MEDIA_FOUND.sub("<__media__>", text if settings.raw else text.replace(mark, ""))
        if vocab.add_bos and vocab.bos >= 0 and ids[:1] != [vocab.bos]:
            ids.insert(0, vocab.bos)
        if not ids:
            raise InputError("the prompt is empty")
        return Rendered(text, ids)

    def _chat(self, messages: list[Message], settings: Settings) -> tuple[str, str]:
        """The text, and the character that marks special-token text from inside a message, if there is any."""
        vocab = self.vocab
        bos, eos = (vocab.piece(token) if token >= 0 else "" for token in (vocab.bos, vocab.eos))
        source, render = self.source(settings), partial(template.render, bos=bos, eos=eos)
        framing = self.framing(settings)
        messages = [template.reread(message, framing) for message in messages]
        own = (part for message in messages for part in message.parts if not isinstance(part, Markup))
        said = "\n".join([settings.tools or "", *map(_said, own)])
        if not re.search(self._special, said):
            return render(source, messages, settings=settings), ""

        taken = set(said + source)
        mark = next(chr(code) for code in range(0x10FFFD, 0, -1) if chr(code) not in taken)
        marking = partial(re.sub, f"(?={self._special})", mark)

        def marked(part: Part) -> Part:
            if isinstance(part, ToolCall):
                return replace(part, name=marking(part.name), arguments=marking(_arguments(part)))
            return part if isinstance(part, Markup | Image) else replace(part, text=marking(part.text))

        settings = settings.changed(tools=marking(settings.tools)) if settings.tools else settings
        text = render(source, [Message(m.role, [*map(marked, m.parts)]) for m in messages], settings=settings)
        for escaped in (repr(mark), json.dumps(mark)):  # as a template writes it inside a table
            text = text.replace(escaped[1:-1], mark)
        return text, mark

    def _marked(self, text: str, mark: str) -> list[int]:
        """Special-token text after the mark is tokenised as plain text."""
        vocab, parts = self.vocab, re.split(f"(?<!{mark})({self._special})", text)
        specials = [vocab.specials[part] for part in parts[1::2]]
        ids: list[int] = []
        for index, plain in enumerate(parts[::2]):
            if index and vocab.attribute(specials[index - 1], "RSTRIP"):
                plain = plain.lstrip()
            if index < len(specials) and vocab.attribute(specials[index], "LSTRIP"):
                plain = plain.rstrip()
            ids += self._plain(plain.replace(mark, "")) + specials[index : index + 1]
        return ids

    def fit(
        self,
        messages: list[Message],
        settings: Settings,
        context: int,
        taken: int = 0,
        more_room: str = "raise the context (-c)",
    ) -> Rendered:
        """Drop the oldest whole turns until the prompt, `taken` more tokens and a reply have room.

        `more_room` is the advice for a last turn that does not fit by itself.
        """
        head = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
        wanted = settings.max_tokens if settings.max_tokens > 0 else _REPLY_ROOM
        room = context - taken - min(wanted, _REPLY_ROOM, context // 4)
        turns = [head, *(index for index in range(head + 1, len(messages)) if messages[index].role == "user")]
        characters = [0, *accumulate(len(message.content) for message in messages)]

        @cache
        def from_cut(cut: int) -> Rendered:
            return replace(self.build(messages[:head] + messages[cut:], settings), dropped=cut - head)

        def fits(cut: int) -> bool:
            hopeless = characters[-1] - characters[cut] > 64 * context  # spares rendering a very long history
            return not hopeless and len(from_cut(cut).ids) <= room

        cut = head
        if len(turns) > 1 and not fits(head):
            # The cut goes on to the next of some marks, which are counted in tokens from the start of the conversation.
            # So it stays where it is for several turns, and those turns reuse the cache.
            first, known = bisect_left(turns, True, lo=1, hi=len(turns) - 1, key=fits), self._counts
            texts = [_counted(message)[: 64 * context] for message in messages]
            self._counts = {text: known.get(text) or len(self.vocab.encode(text)) for text in texts}
            before = [0, *accumulate(self._counts[text] + _MARKUP for text in texts)]
            stretch = max(1, context // 5)
            marks = (b for a, b in pairwise(turns[first - 1 :]) if before[a] // stretch < before[b] // stretch)
            cut = next(marks, turns[first])
            cut = cut if len(from_cut(cut).ids) + taken >= context // 2 else turns[first]
        rendered = from_cut(cut)
        if (needed := len(rendered.ids) + taken) >= context:
            rows = sum(token < 0 for token in rendered.ids)
            share, remedy = (
                (f", {rows} of them for images,", "lower --image-max-tokens") if rows else ("", "shorten it")
            )
            raise ContextFull(
                f"the prompt needs {needed} tokens{share} and the context holds {context}, which leaves none for a "
                f"reply: {remedy} or {more_room}"
            )
        return rendered

    def unspellable(self, text: str) -> list[str]:
        """Characters whose bytes the vocabulary lacks. The tokenizer drops those bytes without a word."""
        lost = []
        for char in sorted(char for char in set(text) if not " " <= char <= "~" and not char.isspace()):
            spelt = b"".join(map(self.vocab.bytes_of, self.vocab.encode(char))).strip(b" ")
            if not spelt or (len(spelt) < len(char.encode()) and not spelt.decode(errors="ignore")):
                lost.append(char)
        return lost

    def aligned(self, ids: list[int], cached: list[int]) -> list[int]:
        """The same text, spelt with the cache's tokens where it can be.

        A sampled reply need not be split the way the tokenizer would split it, and that would cost its whole cache.
        """
        special = set(self.vocab.specials.values())
        new = old = 0
        agreed = (0, 0)
        ours = theirs = b""
        while ours.startswith(theirs) or theirs.startswith(ours):
            if ours == theirs:
                while new < len(ids) and old < len(cached) and ids[new] == cached[old]:
                    new, old = new + 1, old + 1
                agreed, ours, theirs = (new, old), b"", b""
            tokens, at = (ids, new) if len(ours) <= len(theirs) else (cached, old)
            if at == len(tokens) or tokens[at] < 0 or tokens[at] in special:
                break
            if not (data := self.vocab.bytes_of(tokens[at])):
                break
            if tokens is ids:
                ours, new = ours + data, new + 1
            else:
                theirs, old = theirs + data, old + 1
        return cached[: agreed[1]] + ids[agreed[0] :]
