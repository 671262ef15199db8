"""How the versions of one reply differ: in their settings, and from which token on."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tokenglass.configs.schema import named
from tokenglass.engine.conversations.entry import Entry, as_stored
from tokenglass.engine.conversations.reply_start import unrecorded
from tokenglass.engine.events import Token
from tokenglass.engine.text.prefix import common_prefix_length

# A reply's heading names its model, and the seed that counts is the one that was drawn.
_COMPARED = [name for name in named("url", "Runtime", "Offload", "Sampling", "Prompt") if name != "seed"]


class Parting(NamedTuple):
    """Where one of two replies leaves the other."""

    start: int  # in its content: the characters of the token there, which are none if it has ended or has no tokens
    end: int
    token_index: int | None


def distinguishing_settings(entry: Entry, versions: Sequence[Entry]) -> dict[str, Any]:
    """A reply's values of the settings in which its versions differ. If none and no model does, that is its seed."""
    own = entry.details.get("settings")
    recorded = [version.details for version in versions if version.details.get("settings")]
    if not own or len(recorded) < 2:
        return {}
    differing = {}
    for name in _COMPARED:
        values = [as_stored(details["settings"][name]) for details in recorded if name in details["settings"]]
        if name in own and any(value != values[0] for value in values):
            differing[name] = own[name]
    models = {details.get("label") for details in recorded}
    seeds = {details.get("seed") for details in recorded}
    if not differing and len(models) == 1 and len(seeds) > 1 and entry.details.get("seed") is not None:
        return {"seed": entry.details["seed"]}
    return differing


def partings(entries: Sequence[Entry], tokens: Sequence[list[Token]]) -> tuple[Parting, Parting] | None:
    """Where each of two replies parts from the other, or None if they do not.

    Replies of one model part at the first id that differs. Other models cut text differently, so there it is the token
    that holds the first character that differs.
    """
    first, second = entries
    if first.content == second.content:
        return None
    fingerprint = first.details.get("fingerprint")
    has_all_tokens = all(own and not unrecorded(entry, own) for entry, own in zip(entries, tokens, strict=True))
    has_ids = has_all_tokens and all(own[0].id is not None for own in tokens)
    if has_ids and fingerprint and fingerprint == second.details.get("fingerprint"):
        ids = [[token.id for token in own] for own in tokens]
        index = common_prefix_length(*ids)
        return _at_token(first, tokens[0], index), _at_token(second, tokens[1], index)
    character = common_prefix_length(first.content, second.content)
    return _at_character(first, tokens[0], character), _at_character(second, tokens[1], character)


def _token_starts(entry: Entry, tokens: list[Token]) -> list[int]:
    """Where each token's text starts in the content, and last where the last one ends."""
    before_tokens = len(entry.details.get("opener", "")) + len(unrecorded(entry, tokens))
    return list(accumulate((len(token.text) for token in tokens), initial=before_tokens))


def _at_token(entry: Entry, tokens: list[Token], index: int) -> Parting:
    starts = _token_starts(entry, tokens)
    if index >= len(tokens):
        return Parting(starts[-1], starts[-1], None)
    return Parting(starts[index], starts[index + 1], index)


def _at_character(entry: Entry, tokens: list[Token], character: int) -> Parting:
    starts = _token_starts(entry, tokens)
    for index in range(len(tokens)):
        if starts[index] <= character < starts[index + 1]:
            return Parting(starts[index], starts[index + 1], index)
    return Parting(character, character, None)
