"""What to call a model. A file's own `general.name` can be a hash, or the same for all of a family."""

import os
import re
from pathlib import Path

from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources import converted, quants


def known_name(spec: str, header: Header) -> str:
    """The last part of what was given to -m."""
    if isinstance(origin := converted.record(header.path).get("spec"), str):
        spec = origin
    elif os.path.isfile(os.path.expanduser(spec)):
        plain = quants.stem(header.path.name)
        if not re.fullmatch(r"(sha256-)?[0-9a-f]{32,}|(ggml-)?model([-_.]\w+)?", plain):
            return plain
        return header.path.parent.name if re.fullmatch("[0-9a-f]{32,}", header.name) else header.name
    if cached := re.search(r"models--[^/\\]+?--([^/\\]+)[/\\]snapshots[/\\][0-9a-f]{40}", spec):  # Hugging Face's cache
        return cached[1]
    name, _, tag = Path(spec).name.partition(":")
    return name if quants.QUANT.search(tag.upper()) and "/" in spec else Path(spec).name


def same_but_for_quant(first: str, second: str) -> bool:
    """Whether two values of -m name quantisations of one model."""

    def without_quant(spec: str) -> str:
        return quants.QUANT.sub("", spec.upper()).rstrip(":-")

    return without_quant(first) == without_quant(second)
