"""Finding the projector that belongs to a model."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tokenglass.engine.errors import Unsupported
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.progress import Progress
from tokenglass.engine.models.sources import converted, hub_cache, ollama, quants
from tokenglass.engine.models.sources.locate import REPO

_PRECISIONS = ("F16", "BF16", "F32", "Q8_0")


def _family(name: str) -> str:
    """A file's name without its quantisation and its role. A projector often has no other."""
    words = re.split("[^A-Z0-9]+", quants.QUANT.sub("", quants.stem(name).upper()))
    return "".join(word for word in words if word not in ("MMPROJ", "MODEL", "GGML", "UD", "I1", "GGUF"))


def choose(model: str, names: Iterable[str]) -> list[str]:
    """The projectors that are named for this model, then those named for none, then others if it is the only model."""
    names, own = list(names), _family(model)
    alone = {*map(_family, quants.models_among(names))} <= {own}

    def rank(name: str) -> tuple[bool, bool, int]:
        precision = (*_PRECISIONS, quants.label(name)).index(quants.label(name))
        return _family(name) != own, bool(_family(name)), precision

    found = [name for name in names if "mmproj" in Path(name).name.lower() and name.lower().endswith(".gguf")]
    return sorted((name for name in found if alone or _family(name) in (own, "")), key=rank)


def _beside(header: Header) -> tuple[Path, str | None] | None:
    """A split model often has a folder of its own, under the projector's."""
    for folder in header.path.parents[: 1 + bool(quants.QUANT.search(header.path.parent.name.upper()))]:
        with suppress(OSError):
            names = os.listdir(folder)
            for name in choose(header.path.name, names):
                if _family(name) == _family(header.path.name):
                    return folder / name, None
                sure = not _family(name) and len({*map(_family, quants.models_among(names))}) < 2
                doubt = f"Images go through {name}, which lies beside the model. --mmproj names another."
                return folder / name, None if sure else doubt
    return None


def _converted(origin: str, progress: Progress) -> Path | None:
    repo = None if os.path.isabs(origin) else origin
    folder = hub_cache.cached_checkpoint(repo) if repo else Path(origin)
    if not (folder and folder.is_dir()) and (earlier := converted.earlier_projector(origin)):
        return earlier
    if repo and not (folder and (not checkpoint.sees(folder) or any(folder.glob("*processor_config.json")))):
        from tokenglass.engine.models.sources import hub

        folder = hub.snapshot(repo, progress, checkpoint.sees)
    return (
        converted.projector(checkpoint.Source(folder, repo), progress) if folder and checkpoint.sees(folder) else None
    )


def find(spec: str, model: Header, progress: Progress) -> tuple[Path, str | None]:
    """The file, with a notice if its name leaves a doubt. `spec` is what was given to -m."""
    found, repo = None, spec.partition(":")[0]
    if isinstance(origin := converted.record(model.path).get("spec"), str):
        found = _converted(origin.removesuffix(f":{model.path.stem.rpartition('-')[2].lower()}"), progress)
    elif manifest := ollama.named(spec):
        found = next(iter(manifest.files("projector")), None)
    elif beside := _beside(model):
        return beside
    elif REPO.fullmatch(repo) and not os.path.exists(repo):
        from tokenglass.engine.models.sources import hub

        found = hub.fetch_first(repo, lambda names: choose(model.path.name, names), progress)
    if not found:
        raise Unsupported(
            f"{model.name} has no projector, so it cannot see images: name one with --mmproj, or use a vision model "
            "such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )
    return found, None
