"""What to call a model. A file's own `general.name` can be a hash, or the same for all of a family."""

import os
import re
from pathlib import Path

from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources import converted, quants

_HASH = "[0-9a-f]{32,}"
_MEANINGLESS_STEM = re.compile(
    rf"""
    (sha256-)? {_HASH}                # a blob in Ollama's store or Hugging Face's cache
    | (ggml-)? model ([-_.]\w+)?      # such as ggml-model-f16
    """,
    re.VERBOSE,
)
_HUB_SNAPSHOT = re.compile(
    r"""
    models-- [^/\\]+? -- (?P<repo> [^/\\]+ )  # in Hugging Face's cache: models--OWNER--REPO
    [/\\] snapshots [/\\] [0-9a-f]{40}
    """,
    re.VERBOSE,
)


def known_name(spec: str, header: Header) -> str:
    """The name by which the user knows a model: as a rule, the last part of what was given to -m."""
    converted_from = converted.spec_of(header.path)
    if converted_from is not None:
        return _name_in_spec(converted_from)
    if os.path.isfile(os.path.expanduser(spec)):
        return _name_of_file(header)
    return _name_in_spec(spec)


def _name_of_file(header: Header) -> str:
    """The first that means something of the file's name, the name inside it and its folder's."""
    stem = quants.stem(header.path.name)
    if not _MEANINGLESS_STEM.fullmatch(stem):
        return stem
    if not re.fullmatch(_HASH, header.name):
        return header.name
    return header.path.parent.name


def _name_in_spec(spec: str) -> str:
    """The name of a repository or a folder without its quantisation, or an Ollama model's with its tag."""
    snapshot = _HUB_SNAPSHOT.search(spec)
    if snapshot:
        return snapshot["repo"]
    last_part = Path(spec).name
    name, _, tag = last_part.partition(":")
    if "/" in spec and quants.QUANT.search(tag.upper()):
        return name
    return last_part


def same_but_for_quant(first: str, second: str) -> bool:
    """Whether two values of -m name quantisations of one model."""
    return _without_quant(first) == _without_quant(second)


def _without_quant(spec: str) -> str:
    return quants.QUANT.sub("", spec.upper()).rstrip(":-")
