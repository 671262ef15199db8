"""The Hugging Face cache on disk, read directly: huggingface_hub's scan would add 0.1 s to every start."""

import os
from pathlib import Path

from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.sources import quants

_FOLDER_PREFIX = "models--"  # owner/repo is kept in models--owner--repo


def root() -> Path:
    """The cache's folder, found by the same variables as huggingface_hub reads."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hf_home = os.environ.get("HF_HOME") or Path(cache_home, "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(hf_home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


def repos() -> list[str]:
    """The repositories that have anything in the cache."""
    folders = root().glob(f"{_FOLDER_PREFIX}*")
    return sorted(folder.name.removeprefix(_FOLDER_PREFIX).replace("--", "/") for folder in folders)


def folder_of(repo: str) -> Path:
    return root() / (_FOLDER_PREFIX + repo.replace("/", "--"))


def repo_of(file: Path) -> str | None:
    """The repository that a file in the cache belongs to."""
    return next((repo for repo in repos() if file.is_relative_to(folder_of(repo))), None)


def snapshots(repo: str) -> list[Path]:
    """The cached revisions of a repository, main first."""
    folder = folder_of(repo)
    try:
        main_commit = (folder / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        main_commit = ""
    return sorted(folder.glob("snapshots/*"), key=lambda snapshot: (snapshot.name != main_commit, snapshot.name))


def gguf_files(folder: Path) -> dict[str, Path]:
    """The GGUF files under a folder, by relative name. Linked folders are not entered and dead links are left out."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if not name.endswith(".gguf"):
                continue
            file = Path(parent, name)
            if os.path.isfile(file):
                files[file.relative_to(folder).as_posix()] = file
    return files


def cached_files(repo: str) -> dict[str, Path]:
    """The files of a repository's whole GGUF models, over all its cached revisions. Main's win on a shared name."""
    model_files = {}
    for snapshot in reversed(snapshots(repo)):
        files = gguf_files(snapshot)
        for model in quants.models_among(files):
            for part in part_names(model):
                model_files[part] = files[part]
    return model_files


def cached_checkpoint(repo: str) -> Path | None:
    """The first cached revision that has all the files that a conversion needs."""
    for snapshot in snapshots(repo):
        if not checkpoint.missing_files(snapshot):
            return snapshot
    return None
