"""Choosing one model among the GGUF files of a repository, by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from tokenglass.engine.models.gguf.header import SPLIT_SUFFIX, part_names

_DEFAULT_QUANT = "Q4_K_M"
# About the bits per weight of a whole file.
_BITS_PER_WEIGHT = {
    "IQ1_S": 2.0, "IQ1_M": 2.15,
    "IQ2_XXS": 2.38, "IQ2_S": 2.74, "IQ2_M": 2.93,
    "Q2_K": 3.15, "Q2_K_L": 3.25, "Q2_K_XL": 3.3,
    "IQ3_XXS": 3.26, "IQ3_S": 3.66, "IQ3_M": 3.76,
    "Q3_K_S": 3.65, "Q3_K": 4.0, "Q3_K_M": 4.0, "Q3_K_L": 4.3, "Q3_K_XL": 4.35,
    "MXFP4": 4.4, "NVFP4": 4.45, "IQ4_XS": 4.46, "IQ4_NL": 4.64,
    "Q4_0": 4.65, "Q4_K_S": 4.67, "Q4_K": 4.9, "Q4_K_M": 4.9, "Q4_K_XL": 5.15, "Q4_1": 5.16, "Q4_K_L": 5.17,
    "Q5_K_S": 5.57, "Q5_0": 5.58, "Q5_K": 5.7, "Q5_K_M": 5.7, "Q5_K_L": 5.9, "Q5_K_XL": 5.9, "Q5_1": 6.05,
    "F16": 16,
}  # fmt: skip
_OVERHEAD_BITS = 0.55  # any other quantisation counts as the number in its name, and this much more
_UNLABELLED_BITS = 17  # a file that does not say is likely to be unquantised
# The order among those that are equally near to the default.
_PREFERRED = (
    "Q4_K_M", "Q4_K_S", "Q4_K_XL", "Q4_0", "IQ4_XS", "MXFP4",
    "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16",
)  # fmt: skip

# A quantisation, as a whole word of a name in capitals.
QUANT = re.compile(
    r"""
    (?<![A-Z0-9])
    (?: [IT]?Q[0-9] (?: _[A-Z0-9]{1,3} (?![A-Z0-9]) )*  # Q8_0, Q4_K_M, IQ2_XXS, TQ1_0
      | B?FP? (?:16|32)                                 # F16, FP16, BF16, F32
      | (?:MX|NV) FP4
    )
    (?![A-Z0-9])
    """,
    re.VERBOSE,
)
_DRAFT_KINDS = "(?:mtp|eagle3|dflash|dspark)"
# The name of a file that goes with a model, and is none itself.
_COMPANION = re.compile(
    rf"""
    mmproj                              # a projector
    | ^imatrix | \.imatrix\.gguf$       # an importance matrix
    | (?<![a-z]) {_DRAFT_KINDS} [-_.]   # a draft head
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DRAFT_FOLDER = re.compile(rf"(?:^|/){_DRAFT_KINDS}/", re.IGNORECASE)
_MTP_WORD = re.compile(r"[-_.]MTP(?=[-_])")


def models_among(names: Collection[str]) -> list[str]:
    """The first file of each whole model, plainest name first. Projectors and drafts are not models."""
    present = set(names)
    candidates = [name for name in present if _starts_whole_gguf(name, present) and not _DRAFT_FOLDER.search(name)]
    models = [name for name in candidates if not _is_companion(name)]
    if not models:  # a whole model that includes its draft head is named …-MTP-…, as the head alone is
        models = [name for name in candidates if not _is_companion(_MTP_WORD.sub("", name))]
    return sorted(models, key=lambda name: (len(name), name))


def _starts_whole_gguf(name: str, present: set[str]) -> bool:
    """Whether a file is a GGUF in one piece, or the first part of one whose other parts are all present."""
    if not name.lower().endswith(".gguf"):
        return False
    parts = part_names(name)
    return parts[0] == name and present.issuperset(parts)


def _is_companion(name: str) -> bool:
    return bool(_COMPANION.search(PurePosixPath(name).name))


def choose(names: Collection[str], quant: str | None) -> str | None:
    """The model with this quantisation or file name. Without one, it is the model nearest to Q4_K_M in bits."""
    models = models_among(names)
    if not quant:
        return min(models, key=_distance_from_default, default=None)

    wanted = stem(quant).upper()
    for name in models:
        if wanted in (label(name).upper(), stem(name).upper()):
            return name
    if "-" in wanted:  # a quantisation with its maker's prefix, such as UD-Q4_K_XL
        for name in models:
            if stem(name).upper().endswith(f"-{wanted}"):
                return name
    return None


def _distance_from_default(name: str) -> tuple[float, int]:
    """A file's sort key: how far it is from the default in bits per weight, and then its rank in `_PREFERRED`."""
    quant = label(name)
    distance = abs(bits_per_weight(name) - _BITS_PER_WEIGHT[_DEFAULT_QUANT])
    rank = _PREFERRED.index(quant) if quant in _PREFERRED else len(_PREFERRED)
    return distance, rank


def bits_per_weight(name: str) -> float:
    """About how many bits a weight has in a file of this name."""
    quant = label(name)
    if quant in _BITS_PER_WEIGHT:
        return _BITS_PER_WEIGHT[quant]
    number = re.search(r"\d+", quant)
    if number and QUANT.fullmatch(quant):
        return int(number[0]) + _OVERHEAD_BITS
    return _UNLABELLED_BITS


def label(name: str) -> str:
    """What to write after the colon to get this file: its quantisation, or failing that its name."""
    quants: list[str] = QUANT.findall(name.upper())
    return quants[-1] if quants else stem(name)


def stem(name: str) -> str:
    """A file's name without its folder, its part number and .gguf."""
    file_name = PurePosixPath(name).name
    return SPLIT_SUFFIX.sub("", file_name).removesuffix(".gguf")
