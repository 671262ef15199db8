"""Choosing one model among the GGUF files of a repository, by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from tokenglass.engine.models.gguf.header import SPLIT_SUFFIX, part_names

_FOUR_BITS = ("Q4_K_M", "Q4_K_S", "Q4_K_XL", "Q4_0", "IQ4_XS", "MXFP4")
PREFERRED = (*_FOUR_BITS, "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16")
QUANT = re.compile(
    r"(?<![A-Z0-9])(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|B?FP?(?:16|32)|(?:MX|NV)FP4)(?![A-Z0-9])"
)
COMPANION = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|^mtp-", re.IGNORECASE)


def models_among(names: Collection[str]) -> list[str]:
    """The first file of each model that has all its parts, plainest name first. Projectors are not models."""
    present = set(names)
    ggufs = [n for n in present if n.lower().endswith(".gguf") and not COMPANION.search(PurePosixPath(n).name)]
    models = [name for name in ggufs if (parts := part_names(name))[0] == name and present.issuperset(parts)]
    return sorted(models, key=lambda name: (len(name), name))


def label(name: str) -> str:
    """What to write after the colon to get this file: its quantisation, or failing that its name."""
    found = QUANT.findall(name.upper())
    return str(found[-1]) if found else stem(name)


def choose(names: Collection[str], quant: str | None) -> str | None:
    models = models_among(names)
    if not quant:
        rank = {each: index for index, each in enumerate(PREFERRED)}
        return min(models, key=lambda name: rank.get(label(name), len(rank)), default=None)
    wanted = stem(quant).upper()
    exact = [name for name in models if wanted in (label(name).upper(), stem(name).upper())]
    prefixed = [name for name in models if "-" in wanted and stem(name).upper().endswith(f"-{wanted}")]  # UD-Q4_K_XL
    return next(iter(exact + prefixed), None)


def stem(name: str) -> str:
    return SPLIT_SUFFIX.sub("", PurePosixPath(name).name).removesuffix(".gguf")
