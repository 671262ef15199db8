"""Downloading from the Hugging Face hub into its usual cache."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils import logging
from huggingface_hub.utils.tqdm import tqdm

from tokenglass.configs import InputError
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.progress import Progress
from tokenglass.engine.models.sources import converted, hub_cache, quants

LISTING_TIMEOUT_S = 20
_WEIGHTS = (checkpoint.WEIGHTS, checkpoint.SHARD_INDEX, checkpoint.PICKLED, checkpoint.PICKLED_INDEX)
# What llama.cpp's converter may read besides the weights.
_BESIDES = re.compile(r"(?:additional_chat_templates/)?[^/]+\.(?:json|jinja|txt|model|tiktoken)(?:\.v\d)?|\d_\w+/[^/]+")

_LOGS = re.compile(r"^trainer_state\.json|_results\.json")  # of the training


def fetch(repo: str, quant: str | None, progress: Progress) -> Path:
    """A repository's GGUF, or else its safetensors converted to one."""
    names = _listing(repo, progress)
    if first := quants.choose(names, quant):
        paths = [_download(repo, name, progress) for name in part_names(first)]
        if "generation_config.json" in names:
            _download(repo, "generation_config.json", progress)
        return paths[0]
    if models := quants.models_among(names):
        raise InputError(f"{repo} has no {quant}; it offers {', '.join(sorted(set(map(quants.label, models))))}")
    if "config.json" not in names or not set(_WEIGHTS) & set(names):
        raise InputError(f"{repo} has no GGUF or safetensors model; see llama.cpp's convert_hf_to_gguf.py")
    return _fetch_checkpoint(repo, names, quant, progress)


def fetch_first(repo: str, among: Callable[[list[str]], list[str]], progress: Progress) -> Path | None:
    """The first of the files that `among` picks from the repository's."""
    return next((_download(repo, name, progress) for name in among(_listing(repo, progress))), None)


def snapshot(repo: str, progress: Progress, wanted: Callable[[Path], bool] = bool) -> Path:
    """A repository's checkpoint, as it is. Its weights come only if it is `wanted` by its other files."""
    names = _listing(repo, progress)
    if "config.json" not in names or not (first := next((name for name in _WEIGHTS if name in names), None)):
        raise InputError(f"{repo} holds no checkpoint: name the repository that the GGUF was converted from")
    _fetch_besides(repo, names, progress)
    if not wanted(folder := _download(repo, "config.json", progress).parent):
        return folder
    _download(repo, first, progress)
    for name in checkpoint.weight_names(folder):
        _download(repo, name, progress)
    return folder


def _listing(repo: str, progress: Progress) -> list[str]:
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]  # retry warnings would be drawn over the TUI
    progress(f"Looking up {repo}", 0, 0)
    with _explaining(repo):
        return [file.rfilename for file in HfApi().model_info(repo, timeout=LISTING_TIMEOUT_S).siblings or []]


def _fetch_checkpoint(repo: str, names: list[str], quant: str | None, progress: Progress) -> Path:
    from tokenglass.engine.models.convert import route, upstream, writer

    source = checkpoint.Source(_download(repo, "config.json", progress).parent, repo)
    route.is_ours(source, writer.check_config)
    converted.check_quant(source, quant)
    for name in checkpoint.SMALL_FILES:
        if name in names and name != "config.json":
            _download(repo, name, progress)
    if (first := next(name for name in _WEIGHTS if name in names)) in _WEIGHTS[2:]:
        route.is_ours(source, writer.refuse_pickles)
        _download(repo, first, progress)
    if not route.is_ours(source):
        upstream.check(source, progress)
        _fetch_besides(repo, names, progress)
    for name in checkpoint.weight_names(source.folder):
        _download(repo, name, progress)
    return converted.ensure(source, quant, progress)


def _fetch_besides(repo: str, names: list[str], progress: Progress) -> None:
    for name in names:
        if (_BESIDES.fullmatch(name) and not _LOGS.search(name)) or (name.endswith(".py") and checkpoint.trusted()):
            _download(repo, name, progress)


def _download(repo: str, name: str, progress: Progress) -> Path:
    done = 0

    class Bar(tqdm):
        """huggingface_hub reports only to a progress bar, so this one draws nothing and passes the count on."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
            self.size = int(options.get("total") or 0)

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            self.n += n or 0
            done = max(done, int(self.n))  # Xet downloads drive two bars, for bytes received and bytes written
            progress(f"Downloading {name}", min(done, self.size or done), self.size)

    with _explaining(repo):
        return Path(hf_hub_download(repo, name, cache_dir=hub_cache.root(), tqdm_class=Bar))


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, errors.HTTPError, errors.HFValidationError) as error:  # type: ignore[attr-defined]
        raise InputError(_explanation(repo, error)) from None


def _explanation(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated: accept its terms on Hugging Face, then set HF_TOKEN or run `hf auth login`"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"no such file or Hugging Face repository: {repo} (a private repository needs HF_TOKEN)"
        case errors.OfflineModeIsEnabled():
            return f"{repo} is not a file and is not downloaded, and HF_HUB_OFFLINE is set"
        case errors.HfHubHTTPError():
            return f"cannot download {repo}: Hugging Face answered HTTP {error.response.status_code}"
        case OSError(strerror=str(reason)):
            return f"cannot download {repo} into {hub_cache.root()}: {reason}"
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{repo} is not downloaded and the connection to Hugging Face failed: {reason}"
