"""The smallest request that still fails: fewer tools, turns, parts and fields, and shorter texts."""

import copy
import json
from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.bodies import without_identity

MOST_TRIES = 40
_SHORTEST = 24  # characters; below that a text has lost its sense, and a model may fail for that alone
_TEXTS = ("content", "text", "prompt", "input", "system", "instructions", "description", "output")
_KEPT = ("model", "seed", "temperature", "stream", "raw", "cache_prompt", "max_completion_tokens", "num_ctx")


def size(body: Record) -> int:
    return len(json.dumps(body, ensure_ascii=False))


def _texts(value: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key in _TEXTS and isinstance(inner, str) and len(inner) > 2 * _SHORTEST:
            yield (*place, key), inner
        yield from _texts(inner, (*place, key))


def replaced(body: Record, place: tuple[Any, ...], value: Any) -> Record:
    """A copy with another value in one place. None leaves it out."""
    holder: Any = (found := copy.deepcopy(body))
    for key in place[:-1]:
        holder = holder.setdefault(key, {}) if isinstance(holder, dict) else holder[key]
    holder[place[-1]] = value
    if value is None:
        del holder[place[-1]]
    return found


def reworded(body: Record) -> list[Record]:
    """With a word more before its longest text, twice over."""
    place, text = max(_texts(body), key=lambda each: len(each[1]), default=((), ""))
    return [replaced(body, place, f"{word} {text}") for word in ("Hello.", "Now:") if place]


class Shrinking:
    """`body` is always one that was seen to fail."""

    def __init__(self, api: Api, body: Record, fails: Callable[[Record], bool]) -> None:
        self._api, self.body, self._fails, self.tries = api, body, fails, 0

    def _takes(self, body: Record) -> bool:
        if body == self.body or self.tries >= MOST_TRIES:
            return False
        self.tries += 1
        if failed := self._fails(body):
            self.body = body
        return failed

    def run(self) -> Record:
        self._takes(without_identity(self.body))
        self._takes(
            self.body | {"stream": False}
            if "stream_options" not in self.body
            else replaced(self.body | {"stream": False}, ("stream_options",), None)
        )
        if "tools" in self.body and not self._takes({k: v for k, v in self.body.items() if not k.startswith("tool")}):
            self._thin(("tools",), 0)
        self._thin((self._api.turns_key,), 1)
        self._drop_parts()
        self._drop_fields()
        for place, text in sorted(_texts(self.body), key=lambda each: -len(each[1])):
            self._shorten(place, text)
        return self.body

    def _list_at(self, place: tuple[Any, ...]) -> list[Any]:
        value = reduce(getitem, place, self.body) if place[0] in self.body else None
        return value if isinstance(value, list) else []

    def _thin(self, place: tuple[Any, ...], last: int) -> None:
        """Takes out runs of a list, of halving length. The `last` items stay, and at least one."""
        step = len(self._list_at(place)) - last
        while step > 0:
            at = 0
            while at < len(items := self._list_at(place)) - last:
                rest = items[:at] + items[min(at + step, len(items) - last) :]
                at += 0 if rest and self._takes(replaced(self.body, place, rest)) else step
            step = (step + 1) // 2 if step > 1 else 0

    def _drop_parts(self) -> None:
        """The images, files and further texts in the turns that are left."""
        places: list[tuple[Any, ...]] = [("images",)] if self.body.get("images") else []
        for index, turn in enumerate(self._list_at((self._api.turns_key,))):
            keys = [key for key in ("images", "content") if isinstance(turn, dict) and turn.get(key)]
            places += [(self._api.turns_key, index, key) for key in keys]
        for place in places:
            if place[-1] != "images" or not self._takes(replaced(self.body, place, None)):
                self._thin(place, 0)

    def _drop_fields(self) -> None:
        kept = (*_KEPT, "tools", self._api.turns_key, self._api.limit_key, *self._api.sampling_place)
        places: list[tuple[str, ...]] = [(key,) for key in self.body if key not in kept]
        if self._api.sampling_place:
            places += [(*self._api.sampling_place, key) for key in self._api.sampling(self.body) if key not in kept]
        bare = self.body
        for place in places:
            bare = replaced(bare, place, None)
        if not self._takes(bare):
            for place in places:
                self._takes(replaced(self.body, place, None))

    def _shorten(self, place: tuple[Any, ...], text: str) -> None:
        """Bisects how much of the middle can go, since the question is usually at one end."""
        passing, failing = _SHORTEST, len(text)
        while failing - passing > max(_SHORTEST, failing // 16) and self.tries < MOST_TRIES:
            length = 2 * _SHORTEST if (passing, failing) == (_SHORTEST, len(text)) else (passing + failing) // 2
            if self._takes(replaced(self.body, place, text[: length // 2] + text[-(length // 2) :])):
                failing = length
            else:
                passing = length
