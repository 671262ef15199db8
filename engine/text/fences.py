"""Markdown's code fences, around text that may hold fences of its own."""

import re

_SHORTEST_FENCE = 3
_FENCE_LINE = re.compile(r"^(?P<space>\s*)(?P<fence>`{3,}|~{3,})(?P<rest>.*)$", re.MULTILINE)


def code_block(text: str, language: str = "") -> str:
    """Put the text in a fence that is longer than any run of backticks in it, so that nothing in it can close that."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def close_open_fence(text: str) -> str:
    """Close a fence that the text leaves open, which would swallow whatever follows the text."""
    open_fence = ""
    indent = ""
    for space, fence, rest in _FENCE_LINE.findall(text):
        is_inline_code = fence.startswith("`") and "`" in rest
        if not open_fence and not is_inline_code:
            open_fence = fence
            indent = space.rpartition("\n")[2]
        elif open_fence and fence.startswith(open_fence) and not rest.strip():
            open_fence = ""
    if not open_fence:
        return text
    return text.removesuffix("\n") + f"\n{indent}{open_fence}"
