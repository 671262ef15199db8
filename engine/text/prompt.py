"""From messages to the token ids of a prompt that fits the context.

`Prompter.build` takes these steps, and `Prompter.fit` repeats them without the oldest turns (`old_turns.py`) if the
result is too long:

    the messages          [Message("user", "Hi")]
    are escaped           so that a special token's text in them stays text (`special_tokens.py`)
    and rendered          <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n (`template.py`)
    and tokenised         with each image's ids at its marker, and with BOS if the model wants one and there is none
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine import structured
from tokenglass.engine.errors import ContextBound, NoTemplate, PromptTooLong
from tokenglass.engine.markers import PLAIN, Framing
from tokenglass.engine.text import template
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.media import MEDIA_MARKER, SHOWN_MEDIA_MARKER, media_marker
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.old_turns import MARKUP_TOKENS, TurnDropper, count_system_messages
from tokenglass.engine.text.parser import is_field_reasoning, opener
from tokenglass.engine.text.prefix import common_prefix_length
from tokenglass.engine.text.reply_markers import derive_framing
from tokenglass.engine.text.special_tokens import SpecialTokenEscaper, restore_escapes
from tokenglass.engine.text.template_file import read_template
from tokenglass.engine.text.tool_conventions import tooling

if TYPE_CHECKING:
    from tokenglass.engine.native.vocab import Vocab

_REPLY_ROOM = 1024  # tokens kept free for the reply when old turns are dropped; at most a quarter of the context
_UNKNOWN_TEXT = "§"  # stands for a message that has not been written yet
_CONTROL_TOKEN_REACH = 4  # how many tokens back a checkpoint looks for a control token to follow


@dataclass
class Rendered:
    """A prompt, as text and as tokens."""

    text: str
    ids: list[int]
    dropped: int = 0  # the oldest messages after the system prompt that were left out


class Prompter:
    """Makes the prompts of one model. `image_ids` gives the ids that stand for an image, if the model can see one."""

    def __init__(
        self, vocab: "Vocab", metadata: dict[str, Any], image_ids: Callable[[Image], list[int]] | None = None
    ) -> None:
        self.vocab = vocab
        self._image_ids = image_ids
        self._model_template = metadata.get("tokenizer.chat_template")
        self._escaper = SpecialTokenEscaper(vocab)
        self._turn_dropper = TurnDropper(vocab)

    # The template, and what it says about a reply

    def source(self, settings: Settings) -> str:
        """The source of the chat template: that of --chat-template-file, or else the model's own."""
        if settings.template:
            return read_template(Path(settings.template).expanduser(), with_tools=bool(structured.offered(settings)))
        if not self._model_template or not isinstance(self._model_template, str):
            raise NoTemplate("the model has no chat template: use --raw, or give one with --chat-template-file")
        return self._model_template

    def _source_or_empty(self, settings: Settings) -> str:
        """The template to look for markers in. Under --raw it is the model's own, and a model may have none."""
        if settings.template and not settings.raw:
            return self.source(settings)
        return str(self._model_template or "")

    def markers(self, settings: Settings) -> list[str]:
        """The special tokens that structure a chat with this model: BOS, the end tokens and those in the template."""
        source = self._source_or_empty(settings)
        boundary_tokens = {self.vocab.bos, *self.vocab.end_tokens}
        return [text for text, token in self.vocab.specials.items() if token in boundary_tokens or text in source]

    def framing(self, settings: Settings) -> Framing:
        """The markers of a reply under these settings, with the format of calls if tools are offered."""
        if settings.raw:
            return PLAIN
        template_conventions = conventions(self._source_or_empty(settings))
        framing = derive_framing(template_conventions, settings.reasoning_effort)
        tools = structured.offered(settings)
        if tools:
            return tooling(template_conventions).framing(framing, tools)
        return framing

    def openers(self, settings: Settings, prompt: str) -> list[str]:
        """The markers with which the model may begin to reason after this prompt."""
        framing = self.framing(settings)
        reasoning_is_over = prompt.rstrip().endswith((*framing.ends.values(), *framing.leads))
        if reasoning_is_over:
            return []
        source = "" if settings.raw else self._source_or_empty(settings)
        return [start for start, end in framing.ends.items() if (start, end) in framing.pairs or end in source]

    def idle_settings(self, settings: Settings, messages: Sequence[Message] = ()) -> list[str]:
        """A notice for each prompt setting, and each kind of part in the messages, that does nothing here."""
        notices = _raw_notices(settings) if settings.raw else self._chat_notices(settings, messages)
        has_field_reasoning = any(any(map(is_field_reasoning, message.parts)) for message in messages)
        if has_field_reasoning and not conventions(self._source_or_empty(settings)).reasoning_field:
            notices.append("Earlier reasoning is left out: this template has no place for it.")
        return notices

    def _chat_notices(self, settings: Settings, messages: Sequence[Message]) -> list[str]:
        """A notice for each setting, and each use of tools, that the template has no place for."""
        notices = []
        if settings.special:
            notices.append("--special has no effect without --raw.")
        template_conventions = conventions(self._source_or_empty(settings))
        notices += template_conventions.notices(settings)
        tools_offered = bool(structured.offered(settings))
        if tools_offered or template.uses_tools(messages):
            notices += tooling(template_conventions).notices(messages, tools_offered=tools_offered)
        return notices

    # Building a prompt

    def build(self, messages: list[Message], settings: Settings) -> Rendered:
        """Make the prompt for all these messages, however long it is."""
        escape = ""
        encode: Callable[[str], list[int]]
        if settings.raw:
            text = "".join(map(_raw_text, messages))
            encode = partial(self.vocab.encode, parse_special=True) if settings.special else self._escaper.encode_plain
        else:
            text, escape = self._render_chat(messages, settings)
            encode = partial(self._escaper.encode, escape=escape)

        ids = self._encode_with_images(text, encode, messages)
        wants_bos = self.vocab.add_bos and self.vocab.bos >= 0
        if wants_bos and ids[:1] != [self.vocab.bos]:
            ids.insert(0, self.vocab.bos)
        if not ids:
            raise InputError("the prompt is empty")
        return Rendered(MEDIA_MARKER.sub(SHOWN_MEDIA_MARKER, text.replace(escape, "")), ids)

    def _render_chat(self, messages: list[Message], settings: Settings) -> tuple[str, str]:
        """Render the template. Return the text and the escape character in it, which is "" if none was needed."""
        source = self.source(settings)
        framing = self.framing(settings)
        messages = [template.reparsed(message, framing) for message in messages]

        escape = self._escaper.choose_escape(messages, settings.tools or "", source)
        if escape:
            if settings.tools:
                settings = settings.changed(tools=self._escaper.escape_text(settings.tools, escape))
            messages = [self._escaper.escape_message(message, escape) for message in messages]

        bos = self._piece_or_empty(self.vocab.bos)
        eos = self._piece_or_empty(self.vocab.eos)
        text = template.render(source, messages, bos=bos, eos=eos, settings=settings)
        if escape:
            text = restore_escapes(text, escape)
        return text, escape

    def _piece_or_empty(self, token: int) -> str:
        """A token's text. llama.cpp gives a negative id for a token that the vocabulary does not have."""
        return self.vocab.piece(token) if token >= 0 else ""

    def _encode_with_images(self, text: str, encode: Callable[[str], list[int]], messages: list[Message]) -> list[int]:
        """Tokenise the text with `encode`, and put the ids of the messages' images where their markers stand."""
        images: dict[str, Image] = {}
        for message in messages:
            images |= {media_marker(image): image for image in message.images}
        if images and not self._image_ids:
            raise InputError("no image can go here")
        for marker, image in images.items():
            if marker not in text:
                raise InputError(f"the chat template leaves out {image.name}")

        ids = []
        for segment in MEDIA_MARKER.split(text):
            if self._image_ids and segment in images:
                ids += self._image_ids(images[segment])
            elif segment:
                ids += encode(segment)
        return ids

    def fit(
        self,
        messages: list[Message],
        settings: Settings,
        context: int,
        taken: int = 0,
        bound: ContextBound = "setting",
    ) -> Rendered:
        """Make the prompt, without as many of the oldest turns as it takes for `taken` more tokens and a reply to fit.

        If the last turn does not fit by itself, this raises PromptTooLong, which passes `bound` on.
        """
        system_count = count_system_messages(messages)

        @cache
        def build_from(cut: int) -> Rendered:
            rendered = self.build(messages[:system_count] + messages[cut:], settings)
            return replace(rendered, dropped=cut - system_count)

        def tokens_from(cut: int) -> int:
            return len(build_from(cut).ids) + taken

        reply_room = min(_REPLY_ROOM, context // 4)
        if settings.max_tokens > 0:
            reply_room = min(reply_room, settings.max_tokens)
        cut = self._turn_dropper.choose_cut(messages, tokens_from, room=context - reply_room, context=context)
        if tokens_from(cut) >= context:
            image_rows = sum(1 for token in build_from(cut).ids if token < 0)
            raise PromptTooLong(tokens_from(cut), image_rows, context, bound)
        return build_from(cut)

    def answer_prefix(self, question: str, settings: Settings) -> list[int]:
        """The tokens up to the first word of an answer that is given without reasoning."""
        settings = settings.changed(thinking="off", raw=False)
        rendered = self.build([Message("user", question)], settings)
        framing = self.framing(settings)

        open_marker = opener(rendered.text, framing)
        reasoning_end = framing.ends.get(open_marker, "")
        prompt_wrote_lead = not reasoning_end and rendered.text.endswith(framing.lead)
        before_answer = "" if prompt_wrote_lead else reasoning_end + framing.lead
        if not before_answer:
            return rendered.ids
        return rendered.ids + self.vocab.continuation(before_answer)

    def unspellable(self, text: str) -> list[str]:
        """The characters whose bytes the vocabulary lacks. The tokenizer drops those bytes silently."""
        lost = []
        for character in sorted(set(text)):
            is_printable_ascii = " " <= character <= "~"
            if is_printable_ascii or character.isspace():
                continue
            spelling = b"".join(map(self.vocab.bytes_of, self.vocab.encode(character))).strip(b" ")
            only_fragments = len(spelling) < len(character.encode()) and not spelling.decode(errors="ignore")
            if not spelling or only_fragments:
                lost.append(character)
        return lost

    # Keeping the cache usable

    def checkpoint_tails(self, messages: list[Message], settings: Settings, rendered: Rendered) -> list[int]:
        """How many tokens at the end of a prompt the next turn would not share, and how many an edit would not.

        A cache that cannot rewind gets a checkpoint before each such tail. One that is too near the start is left out.
        """
        system_count = count_system_messages(messages)
        kept = messages[:system_count] + messages[system_count + rendered.dropped :]
        next_turn = [*kept, Message("assistant", _UNKNOWN_TEXT), Message("user", _UNKNOWN_TEXT)]
        edited = [*kept[:-1], Message("user", _UNKNOWN_TEXT)]

        tails = []
        for later_messages in (next_turn, edited):
            try:
                later_ids = self.build(later_messages, settings).ids
            except InputError:
                continue
            boundary = self._stable_prefix_length(rendered.ids, later_ids)
            if boundary > MARKUP_TOKENS:
                tails.append(len(rendered.ids) - boundary)
        return tails

    def _stable_prefix_length(self, ids: list[int], later_ids: list[int]) -> int:
        """How many tokens a later prompt shares with this one, whatever its new message says.

        Text can merge with what follows it, so the prefix goes back to a control token if one is near, or else by one.
        """
        common = min(common_prefix_length(ids, later_ids), len(ids) - 1)
        special = set(self.vocab.specials.values())
        for length in range(common, max(0, common - _CONTROL_TOKEN_REACH), -1):
            if ids[length - 1] in special:
                return length
        return common - 1

    def aligned(self, ids: list[int], cached: list[int]) -> list[int]:
        """The same text as `ids`, spelt with the cache's tokens for as far as they have the same bytes.

        A model may sample "a", "b" where the tokenizer gives "ab". Such a difference in a past reply would otherwise
        cost all the cache after it.
        """
        special = set(self.vocab.specials.values())
        at = 0
        cached_at = 0
        while True:
            while at < len(ids) and cached_at < len(cached) and ids[at] == cached[cached_at]:
                at += 1
                cached_at += 1
            rejoined = self._rejoin(ids, at, cached, cached_at, special)
            if rejoined is None:
                return cached[:cached_at] + ids[at:]
            at, cached_at = rejoined

    def _rejoin(
        self, ids: list[int], at: int, cached: list[int], cached_at: int, special: set[int]
    ) -> tuple[int, int] | None:
        """From where two lists of tokens differ, find the indices at which both have spelt the same bytes, if any."""
        spelt = b""
        cached_spelt = b""
        while spelt.startswith(cached_spelt) or cached_spelt.startswith(spelt):
            if len(spelt) <= len(cached_spelt):
                data = self._text_bytes(ids, at, special)
                spelt += data
                at += 1
            else:
                data = self._text_bytes(cached, cached_at, special)
                cached_spelt += data
                cached_at += 1
            if not data:
                return None
            if spelt == cached_spelt:
                return at, cached_at
        return None

    def _text_bytes(self, ids: list[int], at: int, special: set[int]) -> bytes:
        """The bytes of an ordinary token. There are none past the end, for an image's row or for a special token."""
        if at == len(ids) or ids[at] < 0 or ids[at] in special:
            return b""
        return self.vocab.bytes_of(ids[at])


def _raw_text(message: Message) -> str:
    return template.content_with_media_markers(message) if message.images else message.content


def _raw_notices(settings: Settings) -> list[str]:
    """A notice for the settings that only a template would read."""
    notices = []
    if settings.template or settings.thinking != "auto":
        notices.append("--chat-template-file and --thinking have no effect with --raw.")
    if settings.reasoning_effort or settings.chat_template_kwargs:
        notices.append("--reasoning-effort and --chat-template-kwargs have no effect with --raw.")
    if settings.tools:
        notices.append("--tools has no effect with --raw.")
    return notices
