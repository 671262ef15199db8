"""Choosing one model among the GGUF files of a repository, by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from tokenglass.engine.models.gguf.header import SPLIT_SUFFIX, part_names

# About the bits per weight of a whole file. Other names go by their digit.
_BITS = {"Q4_K_M": 4.9, "Q4_K_S": 4.67, "Q4_K_XL": 5.15, "Q4_0": 4.65, "IQ4_NL": 4.64, "IQ4_XS": 4.46, "Q4_1": 5.16}
_BITS |= {"Q4_K": 4.9, "Q4_K_L": 5.17, "MXFP4": 4.4, "NVFP4": 4.45, "Q5_K_S": 5.57, "Q5_0": 5.58, "Q5_K_M": 5.7}
_BITS |= {"Q5_K": 5.7, "Q3_K_XL": 4.35, "Q3_K_L": 4.3, "Q3_K_M": 4.0, "Q3_K": 4.0, "Q3_K_S": 3.65, "IQ3_M": 3.76}
_BITS |= {"Q2_K_XL": 3.3, "Q2_K_L": 3.25, "Q2_K": 3.15, "IQ3_XXS": 3.26, "Q5_K_L": 5.9, "Q5_K_XL": 5.9, "Q5_1": 6.05}
_BITS |= {"IQ3_S": 3.66, "IQ2_M": 2.93, "IQ2_S": 2.74, "IQ2_XXS": 2.38, "IQ1_M": 2.15, "IQ1_S": 2.0, "F16": 16}
_FOUR_BITS = ("Q4_K_M", "Q4_K_S", "Q4_K_XL", "Q4_0", "IQ4_XS", "MXFP4")
PREFERRED = (*_FOUR_BITS, "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16")  # among those that are equally near
QUANT = re.compile(
    r"(?<![A-Z0-9])(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|B?FP?(?:16|32)|(?:MX|NV)FP4)(?![A-Z0-9])"
)
COMPANION = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|(?<![a-z])(?:mtp|eagle3|dflash|dspark)[-_.]", re.IGNORECASE)
_WITH_MTP = re.compile(r"[-_.]MTP(?=[-_])")  # a whole model that includes its draft head is also named so
_DRAFT_FOLDER = re.compile(r"(?:^|/)(?:mtp|eagle3|dflash|dspark)/", re.IGNORECASE)


def models_among(names: Collection[str]) -> list[str]:
    """The first file of each whole model, plainest name first. Projectors and drafts are not models."""
    present = set(names)
    firsts = [n for n in present if n.lower().endswith(".gguf") and part_names(n)[0] == n]
    firsts = [name for name in firsts if not _DRAFT_FOLDER.search(name)]
    whole = {name: PurePosixPath(name).name for name in firsts if present.issuperset(part_names(name))}
    models = [name for name, file in whole.items() if not COMPANION.search(file)]
    models = models or [name for name, file in whole.items() if not COMPANION.search(_WITH_MTP.sub("", file))]
    return sorted(models, key=lambda name: (len(name), name))


def label(name: str) -> str:
    """What to write after the colon to get this file: its quantisation, or failing that its name."""
    found = QUANT.findall(name.upper())
    return str(found[-1]) if found else stem(name)


def _distance(name: str) -> tuple[float, int]:
    """How far a file is from Q4_K_M in bits. One that does not say is likely to be unquantised."""
    quant = label(name)
    digits = re.search(r"\d+", quant) if QUANT.fullmatch(quant) else None
    bits = _BITS.get(quant) or (int(digits[0]) + 0.55 if digits else 17)
    return abs(bits - _BITS["Q4_K_M"]), PREFERRED.index(quant) if quant in PREFERRED else len(PREFERRED)


def choose(names: Collection[str], quant: str | None) -> str | None:
    models = models_among(names)
    if not quant:
        return min(models, key=_distance, default=None)
    wanted = stem(quant).upper()
    exact = [name for name in models if wanted in (label(name).upper(), stem(name).upper())]
    prefixed = [name for name in models if "-" in wanted and stem(name).upper().endswith(f"-{wanted}")]  # UD-Q4_K_XL
    return next(iter(exact + prefixed), None)


def stem(name: str) -> str:
    return SPLIT_SUFFIX.sub("", PurePosixPath(name).name).removesuffix(".gguf")
