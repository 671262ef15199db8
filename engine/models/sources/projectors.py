"""Finding the projector that belongs to a model: the second GGUF, which turns images into embeddings."""

import os
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from tokenglass.engine.errors import Unsupported
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.progress import ReportProgress
from tokenglass.engine.models.sources import converted, hub_cache, ollama, quants
from tokenglass.engine.models.sources.locate import REPO

_PRECISIONS = ("F16", "BF16", "F32", "Q8_0")  # best first
_WORDS_OF_NO_MODEL = ("MMPROJ", "MODEL", "GGML", "UD", "I1", "GGUF")  # in a file's name, these do not say which it is


def find(spec: str, model: Header, progress: ReportProgress) -> tuple[Path, str | None]:
    """A model's projector, with a notice if its name leaves a doubt. `spec` is what was given to -m."""
    source = converted.source_of(model.path)
    if source is not None:
        return _required(_from_checkpoint(source, progress), model), None
    manifest = ollama.named(spec)
    if manifest:
        blobs = manifest.files("projector")
        return _required(blobs[0] if blobs else None, model), None
    beside = _beside(model.path)
    if beside:
        return beside
    return _required(_from_repo(spec, model.path, progress), model), None


def choose(model: str, names: Collection[str]) -> list[str]:
    """The projectors among some files that may be this model's, best first.

    Those that are named for it come first, then those named for no model, then any others if it is the only model.
    """
    family = _family(model)
    is_only_model = _model_families(names) <= {family}
    projectors = [name for name in names if _is_projector(name)]
    projectors.sort(key=_precision_rank)
    named_for_it = [name for name in projectors if _family(name) == family]
    others = [name for name in projectors if _family(name) != family]
    named_for_none = [name for name in others if not _family(name)]
    named_for_another = [name for name in others if _family(name)]
    if is_only_model:
        return named_for_it + named_for_none + named_for_another
    return named_for_it + named_for_none


def _required(projector: Path | None, model: Header) -> Path:
    if not projector:
        raise Unsupported(
            f"{model.name} has no projector, so it cannot see images: name one with --mmproj, or use a vision model "
            "such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )
    return projector


def _is_projector(name: str) -> bool:
    return "mmproj" in Path(name).name.lower() and name.lower().endswith(".gguf")


def _precision_rank(name: str) -> int:
    precision = quants.label(name)
    return _PRECISIONS.index(precision) if precision in _PRECISIONS else len(_PRECISIONS)


def _family(name: str) -> str:
    """A file's name without its quantisation and its role. Of a projector's, often nothing is left."""
    without_quant = quants.QUANT.sub("", quants.stem(name).upper())
    words = re.split("[^A-Z0-9]+", without_quant)
    return "".join(word for word in words if word not in _WORDS_OF_NO_MODEL)


def _model_families(names: Collection[str]) -> set[str]:
    return {_family(name) for name in quants.models_among(names)}


def _beside(model: Path) -> tuple[Path, str | None] | None:
    """The projector in a model's folder, with a notice if it may be another model's."""
    folders = [model.parent]
    if quants.QUANT.search(model.parent.name.upper()):
        folders.append(model.parent.parent)  # a split model often has a folder of its own, under the projector's
    for folder in folders:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        candidates = choose(model.name, names)
        if not candidates:
            continue
        name = candidates[0]
        is_named_for_it = _family(name) == _family(model.name)
        fits_no_other_model = not _family(name) and len(_model_families(names)) <= 1
        if is_named_for_it or fits_no_other_model:
            return folder / name, None
        return folder / name, f"Images go through {name}, which lies beside the model. --mmproj names another."
    return None


def _from_repo(spec: str, model: Path, progress: ReportProgress) -> Path | None:
    """The projector in a model's GGUF repository, if `spec` names one."""
    repo, _, _ = spec.partition(":")
    if not REPO.fullmatch(repo) or os.path.exists(repo):
        return None
    from tokenglass.engine.models.sources import hub

    return hub.fetch_first(repo, partial(choose, model.name), progress)


def _from_checkpoint(repo_or_folder: str, progress: ReportProgress) -> Path | None:
    """The projector converted from the checkpoint that the model was, if that has a vision half."""
    repo = None if os.path.isabs(repo_or_folder) else repo_or_folder
    folder = hub_cache.cached_checkpoint(repo) if repo else Path(repo_or_folder)
    if folder is None or not folder.is_dir():
        earlier = converted.earlier_projector(repo_or_folder)
        if earlier:
            return earlier
    if repo and (folder is None or _lacks_image_processor(folder)):
        from tokenglass.engine.models.sources import hub

        folder = hub.snapshot(repo, progress, needs_weights=checkpoint.has_vision)
    if folder is None or not checkpoint.has_vision(folder):
        return None
    return converted.projector(checkpoint.Source(folder, repo), progress)


def _lacks_image_processor(folder: Path) -> bool:
    return checkpoint.has_vision(folder) and not any(folder.glob("*processor_config.json"))
