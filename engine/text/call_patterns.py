"""Regular expressions for the markers around tool calls.

A marker is known as the template writes it, such as `<tool_call>\\n<function={name}>`. A model varies the whitespace,
so the pattern allows any amount of it beside each tag, and each placeholder becomes a group.
"""

import re
from collections.abc import Iterable

from tokenglass.engine.markers import NEVER_MATCHES

PLACEHOLDER = re.compile(r"(\{(?:name|id|key|any)\})")
SPACE = r"\s*+"

_PLACEHOLDER_PATTERNS = {
    "name": r"[\w.:/-]{1,128}",  # of a tool
    "id": r"[\w.:-]{1,128}",  # of a call
    "key": r'(?!/)[^<>"\n]{1,128}?',  # of an argument; a slash would begin a closing tag
    "any": r"\w{1,16}",  # a word that says nothing new, such as a call's number or an argument's type
}
_UNIT = re.compile(rf"{PLACEHOLDER.pattern}|\s+|.", re.DOTALL)  # a placeholder, whitespace or one character


def marker_pattern(marker: str, *, required: int | None = None, capture: bool = True) -> str:
    """The pattern for a marker.

    With `required`, the text may end anywhere after that many characters of the marker, as a stream does. With
    `capture`, the first use of each placeholder is a group of that name.
    """
    pattern = ""
    captured = set()
    for unit in _UNIT.finditer(marker.rstrip()):
        before = marker[: unit.start()]
        if unit[0].isspace():
            if before:
                pattern += SPACE
            continue

        beside_tag = unit[0] in ("<", "[") or before.endswith((">", "]"))
        if beside_tag and before.strip():
            pattern += SPACE

        if PLACEHOLDER.fullmatch(unit[0]):
            name = unit[0].strip("{}")
            group = f"?P<{name}>" if capture and name not in captured else "?:"
            captured.add(name)
            unit_pattern = f"({group}{_PLACEHOLDER_PATTERNS[name]})"
        else:
            unit_pattern = re.escape(unit[0])

        may_be_missing = required is not None and unit.start() >= required
        pattern += rf"(?:{unit_pattern}|\Z)" if may_be_missing else unit_pattern
    return pattern


def any_marker(markers: Iterable[str], *, required: int | None = None) -> re.Pattern[str]:
    """The pattern for whitespace and then any one of these markers. Blank markers are left out."""
    patterns = [marker_pattern(marker, required=required, capture=False) for marker in markers if marker.strip()]
    alternatives = "|".join(patterns) or NEVER_MATCHES
    return re.compile(f"{SPACE}(?:{alternatives})")
