"""Keeping a cursor inside a list, and a window around the cursor."""


def clamp(value: int, lowest: int, highest: int) -> int:
    """`value`, moved into the range. If the range is empty, `lowest` wins."""
    return max(lowest, min(highest, value))


def window_around(index: int, size: int, total: int) -> range:
    """At most `size` of `total` indices, with `index` as near their middle as the ends allow."""
    start = clamp(index - size // 2, 0, total - size)
    return range(start, min(total, start + size))
