"""The folder of converted models. Beside each GGUF is a record of the source that it was made from."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, paths, write_text
from tokenglass.configs.files import replace_file
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.checkpoint import PROJECTOR, Source
from tokenglass.engine.models.progress import Progress

QUANTS = (  # llama.cpp's other types need an importance matrix
    *("Q8_0", "F16", "F32", "BF16", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K"),
)
REVISION = 1  # raise it when the converter's output changes, so that older files are made again


def check_quant(source: Source, quant: str | None) -> str:
    if quant and quant.upper() not in QUANTS:
        raise InputError(f"{source} holds safetensors, which convert to {', '.join(QUANTS)}, not to {quant}")
    return quant.upper() if quant else source.default_quant


def ensure(source: Source, quant: str | None, progress: Progress) -> Path:
    """The source as a GGUF, converted now unless that was already done."""
    return _ensure(source, check_quant(source, quant), progress)


def projector(source: Source, progress: Progress) -> Path:
    return _ensure(source, PROJECTOR, progress)


def earlier_projector(origin: str) -> Path | None:
    """For a checkpoint that is no longer on disk."""
    target = _target(Source(Path(origin), None if os.path.isabs(origin) else origin), PROJECTOR)
    return target if record(target) else None


def _target(source: Source, quant: str) -> Path:
    place = hashlib.sha256(os.fsencode(source.folder)).hexdigest()[:8]
    return _repo_target(source.repo or f"{source.name[:48]}-{place}", quant)


def _ensure(source: Source, quant: str, progress: Progress) -> Path:
    target = _target(source, quant)
    try:
        if _is_fresh(source, target):
            if "generation" not in (made := record(target)):
                with suppress(OSError):
                    _write_record(source, target, made)
            if not kept_tokenizer(target).exists():
                _keep_tokenizer(source, target)
            return target
        from filelock import FileLock

        target.parent.mkdir(parents=True, exist_ok=True)
        progress(f"Converting {source.name}", 0, 0)
        with FileLock(target.parent / ".lock"):
            if not _is_fresh(source, target):
                _publish(source, quant, target, progress)
    except OSError as error:
        raise InputError(f"cannot convert {source} into {target.parent}: {error.strerror or error}") from None
    return target


def earlier(repo: str, quant: str | None) -> Path | None:
    """A repository's earlier conversion, which outlives the download that it was made from."""
    for each in QUANTS:
        target = _repo_target(repo, each)
        if (made := record(target)) and (each == quant.upper() if quant else made.get("spec") == repo):
            return target
    return None


def record(target: Path) -> dict[str, Any]:
    """How a converted file was made; empty if it is absent or no longer what was written."""
    try:
        made: dict[str, Any] = checkpoint.read_json(target.with_suffix(".json"))
        return made if (made.get("revision"), made.get("size")) == (REVISION, target.stat().st_size) else {}
    except (OSError, InputError):
        return {}


def _repo_target(repo: str, quant: str) -> Path:
    return paths.models_dir() / f"{repo.replace('/', '--')}-{quant}.gguf"


def _is_fresh(source: Source, target: Path) -> bool:
    return record(target).get("stamp") == checkpoint.stamp(source.folder)


def _publish(source: Source, quant: str, target: Path, progress: Progress) -> None:
    from tokenglass.engine.models.convert.route import make

    # One folder for every conversion, so that the next one removes whatever a killed process left.
    scratch = target.with_name("converting")
    spec = str(source) if quant == source.default_quant else f"{source}:{quant.lower()}"
    made = {"revision": REVISION, "spec": spec, "stamp": checkpoint.stamp(source.folder)}
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir()
        make(source, quant, partial := scratch / "partial", progress)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _write_record(source, target, made | {"size": target.stat().st_size})
    _keep_tokenizer(source, target)


def kept_tokenizer(target: Path) -> Path:
    """Where a converted encoder's tokenizer.json is kept, so that it outlives the download."""
    return target.with_suffix(".tokenizer.json")


def _keep_tokenizer(source: Source, target: Path) -> None:
    with suppress(OSError):  # while the source is there, it serves as well
        if checkpoint.is_encoder(source.folder):
            replace_file(kept_tokenizer(target), (source.folder / "tokenizer.json").read_bytes())


def _write_record(source: Source, target: Path, made: dict[str, Any]) -> None:
    """It keeps generation_config.json, so that the model's advice outlives the download too."""
    generation: dict[str, Any] = {}
    with suppress(InputError):
        generation = checkpoint.read_json(source.folder / "generation_config.json")
    write_text(target.with_suffix(".json"), json.dumps(made | {"generation": generation}))
