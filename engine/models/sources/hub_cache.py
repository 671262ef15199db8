"""The Hugging Face cache on disk, read directly: huggingface_hub's scan would add 0.1 s to every start."""

import os
from pathlib import Path

from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.sources import quants


def root() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


def repos() -> list[str]:
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in root().glob("models--*"))


def snapshots(repo: str) -> list[Path]:
    """The cached revisions of a repository, main first."""
    folder = root() / f"models--{repo.replace('/', '--')}"
    try:
        main = (folder / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        main = ""
    return sorted(folder.glob("snapshots/*"), key=lambda snapshot: (snapshot.name != main, snapshot.name))


def gguf_files(folder: Path) -> dict[str, Path]:
    """The GGUF files under a folder, by relative name. Linked folders are not entered and dead links are left out."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if name.endswith(".gguf"))
    return {file.relative_to(folder).as_posix(): file for file in files if os.path.isfile(file)}


def cached_files(repo: str) -> dict[str, Path]:
    """The files of a repository's whole GGUF models, over all its cached revisions."""
    whole: dict[str, Path] = {}
    for snapshot in reversed(snapshots(repo)):
        files = gguf_files(snapshot)
        whole |= {part: files[part] for name in quants.models_among(files) for part in part_names(name)}
    return whole


def cached_checkpoint(repo: str) -> Path | None:
    return next((folder for folder in snapshots(repo) if not checkpoint.missing_files(folder)), None)
