"""The excerpt of a message that a search shows."""

from bisect import bisect_left

_SNIPPET_LENGTH = 110
_SNIPPET_LEAD = 30  # characters before the first word that was found


def snippet_around(content: str, words: list[str]) -> str | None:
    """One line of the content around the first of these folded words that it has, or None if it has none."""
    text = " ".join(content.split())
    folded = text.casefold()
    positions = [folded.find(word) for word in words if word in folded]
    if not positions:
        return None

    # Folding can lengthen a text, as ß becomes ss, so the position must be traced back to the text itself.
    position = bisect_left(range(len(text)), min(positions), key=lambda end: len(text[:end].casefold()))
    start = max(0, position - _SNIPPET_LEAD)
    end = start + _SNIPPET_LENGTH
    before = "…" if start > 0 else ""
    after = "…" if end < len(text) else ""
    return before + text[start:end] + after
