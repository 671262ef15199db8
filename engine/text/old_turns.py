"""Choosing which old turns to leave out of a chat that has outgrown the context.

Dropping the fewest turns that would do moves the start of the prompt at every turn, and then the cache never helps. So
the conversation is divided into stretches of a fifth of the context, counted in tokens from its very start, and the cut
goes on to the first turn of a stretch. It stays there for several turns, and those reuse the cache.

A cut is the index of the first message that is kept after the system prompt.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from tokenglass.engine.text.message import Message

if TYPE_CHECKING:
    from tokenglass.engine.native.vocab import Vocab

MARKUP_TOKENS = 8  # about as many as a template puts around a message
_STRETCHES_PER_CONTEXT = 5
_MOST_CHARACTERS_PER_TOKEN = 64  # with more text than this for each token of the context, a history is not rendered


def count_system_messages(messages: list[Message]) -> int:
    """How many system messages open the conversation. They are never dropped."""
    for index, message in enumerate(messages):
        if message.role != "system":
            return index
    return len(messages)


class TurnDropper:
    """Chooses the cut, and remembers the length of each message so that the next turn need not tokenise it again."""

    def __init__(self, vocab: "Vocab") -> None:
        self._vocab = vocab
        self._token_counts: dict[str, int] = {}  # by text, for the last conversation that was too long

    def choose_cut(self, messages: list[Message], tokens_from: Callable[[int], int], *, room: int, context: int) -> int:
        """The cut at which the conversation fits in `room` tokens, or else the start of its last turn.

        `tokens_from(cut)` renders the conversation from a cut on, and returns how many tokens that takes.
        """
        no_cut = count_system_messages(messages)
        turns = [no_cut]
        turns += [index for index in range(no_cut + 1, len(messages)) if messages[index].role == "user"]
        most_characters = _MOST_CHARACTERS_PER_TOKEN * context
        characters_before = [0, *accumulate(len(message.content) for message in messages)]

        def fits(cut: int) -> bool:
            characters = characters_before[-1] - characters_before[cut]
            return characters <= most_characters and tokens_from(cut) <= room

        if len(turns) == 1 or fits(no_cut):
            return no_cut

        first_fitting = bisect_left(turns, True, lo=1, hi=len(turns) - 1, key=fits)
        smallest_cut = turns[first_fitting]
        tokens_before = self._tokens_before(messages, most_characters)
        stretch = max(1, context // _STRETCHES_PER_CONTEXT)
        for previous_turn, turn in pairwise(turns[first_fitting - 1 :]):
            opens_stretch = tokens_before[previous_turn] // stretch < tokens_before[turn] // stretch
            if opens_stretch:
                keeps_half_the_context = tokens_from(turn) >= context // 2
                return turn if keeps_half_the_context else smallest_cut
        return smallest_cut

    def _tokens_before(self, messages: list[Message], most_characters: int) -> list[int]:
        """For each message, about how many tokens of the conversation come before it."""
        texts = [_counted_text(message)[:most_characters] for message in messages]
        known = self._token_counts
        self._token_counts = {text: known.get(text) or len(self._vocab.encode(text)) for text in texts}
        return [0, *accumulate(self._token_counts[text] + MARKUP_TOKENS for text in texts)]


def _counted_text(message: Message) -> str:
    """The message's content, and the arguments of the calls that are not spelt in it."""
    return message.content + "".join(call.arguments for call in message.calls if not call.text)
