"""Which files Tokenglass itself put into the Hugging Face cache, which other programs share.

A repository's record is a JSON object: by each file's path under `snapshots`, its size and its time of change. A file
that differs in either was downloaded again by something else, and is no longer ours.
"""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tokenglass.configs import InputError, paths, write_text
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.sources import hub_cache


def remember(repo: str, file: Path) -> None:
    """Record a file that was just downloaded. If that fails, it only cannot be removed later."""
    with suppress(OSError, InputError):
        name = file.relative_to(_snapshots(repo)).as_posix()
        record = _read_record(repo) | {name: _stamp(file)}
        write_text(_record_file(repo), json.dumps(record), make_folder=True)


def ours(repo: str) -> list[Path]:
    """The files of a repository that Tokenglass downloaded, and that are as it left them."""
    record = _read_record(repo)
    snapshots = _snapshots(repo)
    files = [file for file in snapshots.rglob("*") if file.is_file()]
    return sorted(file for file in files if record.get(file.relative_to(snapshots).as_posix()) == _stamp(file))


def remove(repo: str, files: Collection[Path]) -> int:
    """Remove these files, and the data that nothing else links to. Returns the bytes freed. Raises OSError."""
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(hub_cache.root())
    folder = hub_cache.folder_of(repo)
    wanted = {folder.resolve() / file.relative_to(folder) for file in files}
    revisions = [revision for cached_repo in cache.repos for revision in cached_repo.revisions]
    cached_files = [file for revision in revisions for file in revision.files if file.file_path in wanted]
    if len(cached_files) < len(wanted):
        raise InputError(f"huggingface_hub finds {folder} damaged, so nothing in it is removed")
    deletion = cache.delete_files(*cached_files)
    deletion.execute()

    holds_nothing = not any(path.is_file() for part in ("blobs", "snapshots") for path in (folder / part).rglob("*"))
    if holds_nothing:
        shutil.rmtree(folder)
    if not ours(repo):
        _record_file(repo).unlink(missing_ok=True)
    return deletion.expected_freed_size


def _snapshots(repo: str) -> Path:
    return hub_cache.folder_of(repo) / "snapshots"


def _stamp(file: Path) -> list[int]:
    status = os.stat(file)
    return [status.st_size, status.st_mtime_ns]


def _record_file(repo: str) -> Path:
    return paths.models_dir() / "downloads" / f"{repo.replace('/', '--')}.json"


def _read_record(repo: str) -> dict[str, list[int]]:
    try:
        record: dict[str, list[int]] = checkpoint.read_json_or_empty(_record_file(repo))
    except InputError:
        return {}
    return record
