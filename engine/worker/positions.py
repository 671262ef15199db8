"""Mapping a sequence's lengths to positions, which differ under M-RoPE."""

from tokenglass.engine.native.projector import TileLayout


class Positions:
    """A token takes one position, but under M-RoPE a tile takes fewer than it has rows. This keeps count of those."""

    def __init__(self) -> None:
        self.shortfalls: dict[int, int] = {}  # by the length at which a tile ends: its rows less its positions

    def after(self, length: int) -> int:
        """The position of the token that follows the first `length`."""
        if not self.shortfalls:
            return length
        return length - sum(shortfall for end, shortfall in self.shortfalls.items() if end <= length)

    def add_tile(self, end: int, row_count: int, layout: TileLayout) -> None:
        """Note the rows that end at length `end`. They are one tile, once or several times over."""
        copies = row_count // layout.row_count
        shortfall = copies * (layout.row_count - layout.position_count)
        if shortfall:
            self.shortfalls[end] = shortfall

    def cut(self, length: int) -> None:
        """Forget the tiles that end beyond the first `length` tokens."""
        self.shortfalls = {end: shortfall for end, shortfall in self.shortfalls.items() if end <= length}
