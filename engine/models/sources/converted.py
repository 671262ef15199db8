"""The folder of converted models.

Beside each GGUF is a record of how it was made: a JSON object with these keys.

    revision    of the converter
    spec        what to give to -m to get this file
    stamp       of the checkpoint's files, which shows when they change
    size        of the GGUF
    generation  the checkpoint's generation_config.json, so that the model's advice outlives the download
"""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, paths, write_text
from tokenglass.configs.files import atomic_write, replace_file
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.checkpoint import PROJECTOR, Source
from tokenglass.engine.models.progress import ReportProgress

# What a checkpoint can be converted to. llama.cpp's other types need an importance matrix.
QUANTS = (
    "Q8_0", "F16", "F32", "BF16", "Q6_K",
    "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0",
    "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS",
    "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K",
)  # fmt: skip
REVISION = 1  # raise it when the converter's output changes, so that older files are made again
_MAX_FOLDER_NAME = 48  # characters of a checkpoint folder's name in that of its GGUF


def check_quant(source: Source, quant: str | None) -> str:
    """The quantisation to convert to, as `QUANTS` spells it: the one that was asked for, or else the default."""
    if not quant:
        return source.default_quant
    if quant.upper() not in QUANTS:
        raise InputError(f"{source} holds safetensors, which convert to {', '.join(QUANTS)}, not to {quant}")
    return quant.upper()


def ensure(source: Source, quant: str | None, progress: ReportProgress) -> Path:
    """The source as a GGUF, converted now unless that was already done."""
    return _ensure(source, check_quant(source, quant), progress)


def projector(source: Source, progress: ReportProgress) -> Path:
    """The source's projector as a GGUF, converted now unless that was already done."""
    return _ensure(source, PROJECTOR, progress)


def earlier(repo: str, quant: str | None) -> Path | None:
    """A repository's earlier conversion, which outlives the download that it was made from."""
    for candidate in QUANTS:
        target = _target_named(repo, candidate)
        conversion = record(target)
        if not conversion:
            continue
        # Only the default conversion has a spec with no quantisation after it.
        is_wanted = candidate == quant.upper() if quant else conversion.get("spec") == repo
        if is_wanted:
            return target
    return None


def earlier_projector(repo_or_folder: str) -> Path | None:
    """The projector that was converted from a checkpoint that is no longer on disk."""
    repo = None if os.path.isabs(repo_or_folder) else repo_or_folder
    target = _target(Source(Path(repo_or_folder), repo), PROJECTOR)
    return target if record(target) else None


def record(target: Path) -> dict[str, Any]:
    """How a converted file was made; empty if it is absent or no longer what was written."""
    try:
        conversion: dict[str, Any] = checkpoint.read_json_or_empty(_record_file(target))
        size = target.stat().st_size
    except (OSError, InputError):
        return {}
    if conversion.get("revision") != REVISION or conversion.get("size") != size:
        return {}
    return conversion


def spec_of(path: Path) -> str | None:
    """What to give to -m to get this file, if Tokenglass converted it."""
    spec = record(path).get("spec")
    return spec if isinstance(spec, str) else None


def source_of(path: Path) -> str | None:
    """The repository or the absolute folder that this file was converted from, if Tokenglass converted it."""
    spec = spec_of(path)
    if spec is None:
        return None
    return spec.removesuffix(f":{quant_of(path).lower()}")


def quant_of(target: Path) -> str:
    """The quantisation in a converted file's name."""
    _, _, quant = target.stem.rpartition("-")
    return quant


def kept_tokenizer(target: Path) -> Path:
    """Where a converted encoder's tokenizer.json is kept, so that it outlives the download."""
    return target.with_suffix(".tokenizer.json")


def files_of(target: Path) -> list[Path]:
    """A conversion's GGUF, and what is kept beside it."""
    return [file for file in (target, _record_file(target), kept_tokenizer(target)) if file.exists()]


def _record_file(target: Path) -> Path:
    return target.with_suffix(".json")


def _target(source: Source, quant: str) -> Path:
    """Where a source's GGUF goes. A hash of a folder's path tells it from others of the same name."""
    if source.repo:
        return _target_named(source.repo, quant)
    path_hash = hashlib.sha256(os.fsencode(source.folder)).hexdigest()[:8]
    return _target_named(f"{source.name[:_MAX_FOLDER_NAME]}-{path_hash}", quant)


def _target_named(name: str, quant: str) -> Path:
    return paths.models_dir() / f"{name.replace('/', '--')}-{quant}.gguf"


def _ensure(source: Source, quant: str, progress: ReportProgress) -> Path:
    """Convert the source unless its GGUF is up to date. Only one conversion runs at a time, over all processes."""
    target = _target(source, quant)
    try:
        if _is_up_to_date(source, target):
            _add_missing_companions(source, target)
            return target
        from filelock import FileLock

        target.parent.mkdir(parents=True, exist_ok=True)
        progress(f"Converting {source.name}", 0, 0)
        with FileLock(target.parent / ".lock"):
            if not _is_up_to_date(source, target):  # whoever held the lock may have made it
                _convert(source, quant, target, progress)
    except OSError as error:
        raise InputError(f"cannot convert {source} into {target.parent}: {error.strerror or error}") from None
    return target


def _is_up_to_date(source: Source, target: Path) -> bool:
    return record(target).get("stamp") == checkpoint.stamp(source.folder)


def _add_missing_companions(source: Source, target: Path) -> None:
    """Keep the advice and the tokenizer with a conversion that lacks them, as one by an earlier release does."""
    conversion = record(target)
    if "generation" not in conversion:
        with suppress(OSError):
            _write_record(source, target, conversion)
    if not kept_tokenizer(target).exists():
        _keep_tokenizer(source, target)


def _convert(source: Source, quant: str, target: Path, progress: ReportProgress) -> None:
    """Write the GGUF, whole or not at all, and then its record."""
    from tokenglass.engine.models.convert.route import make

    spec = str(source) if quant == source.default_quant else f"{source}:{quant.lower()}"
    stamp = checkpoint.stamp(source.folder)
    # One folder for every conversion, so that the next one removes whatever a killed process left.
    scratch = target.with_name("converting")
    partial = scratch / "partial"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir()
        with atomic_write(target, partial):
            make(source, quant, partial, progress)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _write_record(source, target, {"revision": REVISION, "spec": spec, "stamp": stamp, "size": target.stat().st_size})
    _keep_tokenizer(source, target)


def _keep_tokenizer(source: Source, target: Path) -> None:
    with suppress(OSError):  # while the source is there, it serves as well
        if checkpoint.is_encoder(source.folder):
            tokenizer = (source.folder / "tokenizer.json").read_bytes()
            replace_file(kept_tokenizer(target), tokenizer)


def _write_record(source: Source, target: Path, conversion: dict[str, Any]) -> None:
    """Write a conversion's record, with the source's generation_config.json added."""
    try:
        generation = checkpoint.read_json_or_empty(source.folder / "generation_config.json")
    except InputError:
        generation = {}
    write_text(_record_file(target), json.dumps(conversion | {"generation": generation}))
