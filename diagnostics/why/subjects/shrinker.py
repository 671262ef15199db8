"""The smallest request that still fails: fewer tools, turns, parts and fields, and shorter texts."""

import json
from collections.abc import Callable, Collection
from typing import Any

from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.bodies import Place, replaced, texts_in, without_identity

MOST_TRIES = 40
_SHORTEST = 48  # characters; below that a text has lost its sense, and a model may fail for that alone
_LEAST_GAIN = 24  # characters that are worth another try
_LEAST_GAIN_SHARE = 1 / 16
_KEPT_FIELDS = ("model", "seed", "temperature", "stream", "raw", "cache_prompt", "max_completion_tokens", "num_ctx")


def size(body: Record) -> int:
    return len(json.dumps(body, ensure_ascii=False))


class Shrinker:
    """`body` is always one that was seen to fail. The `needed` fields stay, since without them a failure means less."""

    def __init__(self, api: Api, body: Record, fails: Callable[[Record], bool], needed: Collection[str] = ()) -> None:
        self.body = body
        self.tries = 0
        self._api = api
        self._fails = fails
        self._kept = {*_KEPT_FIELDS, *needed, "tools", api.turns_key, api.limit_key, *api.sampling_place}

    def run(self) -> None:
        self._try(without_identity(self.body))
        self._try(replaced(self.body | {"stream": False}, ("stream_options",), None))
        self._drop_tools()
        self._thin((self._api.turns_key,), keep_last=1)
        self._drop_parts()
        self._drop_fields()
        longest_first = sorted(texts_in(self.body), key=lambda item: len(item[1]), reverse=True)
        for place, text in longest_first:
            self._shorten(place, text)

    def _try(self, body: Record) -> bool:
        """Take a smaller body if it still fails."""
        if body == self.body or self.tries >= MOST_TRIES:
            return False
        self.tries += 1
        if not self._fails(body):
            return False
        self.body = body
        return True

    def _list_at(self, place: Place) -> list[Any]:
        if place[0] not in self.body:
            return []
        value: Any = self.body
        for key in place:
            value = value[key]
        return value if isinstance(value, list) else []

    def _drop_tools(self) -> None:
        without_tools = {key: value for key, value in self.body.items() if not key.startswith("tool")}
        if "tools" in self.body and not self._try(without_tools):
            self._thin(("tools",), keep_last=0)

    def _thin(self, place: Place, keep_last: int) -> None:
        """Take runs out of a list, of halving length. At least one item stays."""
        run = len(self._list_at(place)) - keep_last
        while run > 0:
            self._drop_runs(place, run, keep_last)
            run = (run + 1) // 2 if run > 1 else 0

    def _drop_runs(self, place: Place, run: int, keep_last: int) -> None:
        start = 0
        while start < len(self._list_at(place)) - keep_last:
            items = self._list_at(place)
            end = min(start + run, len(items) - keep_last)
            rest = items[:start] + items[end:]
            if not rest or not self._try(replaced(self.body, place, rest)):
                start += run

    def _drop_parts(self) -> None:
        """Drop the images, files and further texts in the turns that are left."""
        turns_key = self._api.turns_key
        places: list[Place] = [("images",)] if self.body.get("images") else []
        for index, turn in enumerate(self._list_at((turns_key,))):
            if isinstance(turn, dict):
                places += [(turns_key, index, key) for key in ("images", "content") if turn.get(key)]
        for place in places:
            dropped_whole = place[-1] == "images" and self._try(replaced(self.body, place, None))
            if not dropped_whole:
                self._thin(place, keep_last=0)

    def _drop_fields(self) -> None:
        """Drop all the optional fields at once, or else one at a time."""
        places: list[Place] = [(key,) for key in self.body if key not in self._kept]
        if self._api.sampling_place:
            samplers = self._api.sampling(self.body)
            places += [(*self._api.sampling_place, key) for key in samplers if key not in self._kept]
        bare = self.body
        for place in places:
            bare = replaced(bare, place, None)
        if not self._try(bare):
            for place in places:
                self._try(replaced(self.body, place, None))

    def _shorten(self, place: Place, text: str) -> None:
        """Bisect how much of the middle can go, since the question is usually at one end."""
        passing = _SHORTEST
        failing = len(text)
        if failing <= _SHORTEST or self._try(replaced(self.body, place, without_middle(text, _SHORTEST))):
            return
        while failing - passing > max(_LEAST_GAIN, _LEAST_GAIN_SHARE * failing) and self.tries < MOST_TRIES:
            length = (passing + failing) // 2
            if self._try(replaced(self.body, place, without_middle(text, length))):
                failing = length
            else:
                passing = length


def without_middle(text: str, length: int) -> str:
    """The two ends of a text, with about this many characters in all."""
    if len(text) <= length:
        return text
    half = max(1, length // 2)
    return text[:half] + text[-half:]
