"""Downloading from the Hugging Face hub into its usual cache."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils import logging
from huggingface_hub.utils.tqdm import tqdm

from tokenglass.configs import InputError
from tokenglass.engine.errors import NoSuchModel
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.progress import ReportProgress, silent
from tokenglass.engine.models.sources import converted, downloads, hub_cache, quants

_LISTING_TIMEOUT_SECONDS = 20
# What llama.cpp's converter may read besides the weights.
_AUXILIARY_FILE = re.compile(
    r"""
    (?: additional_chat_templates/ )? [^/]+ \. (?:json|jinja|txt|model|tiktoken) (?: \.v\d )?
    | \d_\w+ / [^/]+  # a module of sentence-transformers, such as 1_Pooling
    """,
    re.VERBOSE,
)
_TRAINING_LOG = re.compile(r"^trainer_state\.json|_results\.json")
_CHECKPOINT_WEIGHTS = re.compile(r"model[^/]*\.safetensors")
_OFFERED_CONVERSIONS = ("Q4_K_M", "Q5_K_M", "Q6_K", "F16")  # of `converted.QUANTS`, beside the default


class Offer(NamedTuple):
    spec: str  # what to give to -m
    size: int | None  # of the download; a mirror of the hub may not tell it
    converts: bool  # the download is a checkpoint, which is converted here


def fetch(repo: str, quant: str | None, progress: ReportProgress) -> Path:
    """A repository's GGUF, or else its safetensors converted to one."""
    names = _list_files(repo, progress)
    chosen = quants.choose(names, quant)
    if chosen:
        parts = [_download(repo, name, progress) for name in part_names(chosen)]
        if "generation_config.json" in names:
            _download(repo, "generation_config.json", progress)
        return parts[0]

    models = quants.models_among(names)
    if models:
        offered = sorted({quants.label(name) for name in models})
        raise NoSuchModel(f"{repo} has no {quant}; it offers {', '.join(offered)}")
    weights = _weights_or_index(names)
    if "config.json" not in names or not weights:
        raise InputError(f"{repo} has no GGUF or safetensors model; see llama.cpp's convert_hf_to_gguf.py")
    return _fetch_and_convert(repo, names, weights, quant, progress)


def fetch_first(repo: str, choose: Callable[[list[str]], list[str]], progress: ReportProgress) -> Path | None:
    """Download the first of the files that `choose` picks from the repository's, if it picks any."""
    chosen = choose(_list_files(repo, progress))
    return _download(repo, chosen[0], progress) if chosen else None


def snapshot(repo: str, progress: ReportProgress, needs_weights: Callable[[Path], bool] | None = None) -> Path:
    """Download a repository's checkpoint as it is, and return its folder.

    `needs_weights` is asked about the folder once the other files are there, and can spare the download of the weights.
    """
    names = _list_files(repo, progress)
    weights = _weights_or_index(names)
    if "config.json" not in names or not weights:
        raise InputError(f"{repo} holds no checkpoint: name the repository that the GGUF was converted from")
    _download_auxiliary_files(repo, names, progress)
    folder = _download(repo, "config.json", progress).parent
    if needs_weights and not needs_weights(folder):
        return folder
    _download(repo, weights, progress)
    for name in checkpoint.weight_names(folder):
        _download(repo, name, progress)
    return folder


def offers(repo: str) -> list[Offer]:
    """What can be had of a repository: the one that its name alone gives, and then the others from small to large."""
    sizes = _file_sizes(repo, silent, with_sizes=True)
    names = list(sizes)
    default = quants.choose(names, None)
    if default:
        models = sorted(quants.models_among(names), key=lambda name: (name != default, quants.bits_per_weight(name)))
        return [_gguf_offer(repo, name, sizes) for name in models]
    if "config.json" not in names or not _weights_or_index(names):
        raise InputError(f"{repo} has no GGUF or safetensors model")
    weights = [name for name in names if _CHECKPOINT_WEIGHTS.fullmatch(name)]
    specs = [repo, *(f"{repo}:{quant}" for quant in _OFFERED_CONVERSIONS)]
    return [Offer(spec, _total(sizes, weights), converts=True) for spec in specs]


def _gguf_offer(repo: str, name: str, sizes: dict[str, int | None]) -> Offer:
    label = quants.label(name)
    if quants.choose(list(sizes), label) != name:  # another file has the same quantisation
        label = quants.stem(name)
    return Offer(f"{repo}:{label}", _total(sizes, part_names(name)), converts=False)


def _total(sizes: dict[str, int | None], names: list[str]) -> int | None:
    known = [sizes[name] or 0 for name in names]
    return sum(known) if known and all(known) else None


def _list_files(repo: str, progress: ReportProgress) -> list[str]:
    return list(_file_sizes(repo, progress, with_sizes=False))


def _file_sizes(repo: str, progress: ReportProgress, *, with_sizes: bool) -> dict[str, int | None]:
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]  # retry warnings would be drawn over the TUI
    progress(f"Looking up {repo}", 0, 0)
    with _explained_errors(repo):
        info = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS, files_metadata=with_sizes)
    return {file.rfilename: file.size for file in info.siblings or []}


def _weights_or_index(names: list[str]) -> str | None:
    """The file that holds a checkpoint's weights or lists their shards. Safetensors are preferred."""
    for name in (*checkpoint.SAFETENSORS_FILES, *checkpoint.PICKLED_FILES):
        if name in names:
            return name
    return None


def _fetch_and_convert(repo: str, names: list[str], weights: str, quant: str | None, progress: ReportProgress) -> Path:
    """Download a checkpoint and convert it. Small files come first, so that a refusal costs as little as it can."""
    from tokenglass.engine.models.convert import route, upstream, writer

    folder = _download(repo, "config.json", progress).parent
    source = checkpoint.Source(folder, repo)
    route.needs_upstream(source, writer.check_config)  # raises if neither converter can take it
    converted.check_quant(source, quant)
    for name in checkpoint.SMALL_FILES:
        if name in names and name != "config.json":
            _download(repo, name, progress)
    if weights in checkpoint.PICKLED_FILES:
        route.needs_upstream(source, writer.refuse_pickles)  # raises unless llama.cpp's converter can be used
        _download(repo, weights, progress)
    if route.needs_upstream(source):
        upstream.check_architecture(source, progress)
        _download_auxiliary_files(repo, names, progress)
    for name in checkpoint.weight_names(folder):
        _download(repo, name, progress)
    return converted.ensure(source, quant, progress)


def _download_auxiliary_files(repo: str, names: list[str], progress: ReportProgress) -> None:
    for name in names:
        is_auxiliary = _AUXILIARY_FILE.fullmatch(name) and not _TRAINING_LOG.search(name)
        is_trusted_code = name.endswith(".py") and checkpoint.trusted()
        if is_auxiliary or is_trusted_code:
            _download(repo, name, progress)


def _download(repo: str, name: str, progress: ReportProgress) -> Path:
    """One file of a repository, downloaded unless the cache has it."""
    bar_class = _reporting_bar_class(f"Downloading {name}", progress)
    cached_before = [snapshot / name for snapshot in hub_cache.snapshots(repo) if (snapshot / name).exists()]
    with _explained_errors(repo):
        file = Path(hf_hub_download(repo, name, cache_dir=hub_cache.root(), tqdm_class=bar_class))
    if file not in cached_before:
        downloads.remember(repo, file)
    return file


def _reporting_bar_class(label: str, progress: ReportProgress) -> type[tqdm]:
    """A class of progress bar that draws nothing and passes its count on. huggingface_hub reports in no other way."""
    furthest = 0  # of all the bars: a Xet download drives two, for bytes received and bytes written

    class ReportingBar(tqdm):
        def __init__(self, **options: Any) -> None:
            options["disable"] = True
            super().__init__(**options)  # type: ignore[no-untyped-call]
            self.size = int(options.get("total") or 0)

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            done = min(furthest, self.size) if self.size else furthest
            progress(label, done, self.size)

    return ReportingBar


@contextmanager
def _explained_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, errors.HTTPError, errors.HFValidationError) as error:  # type: ignore[attr-defined]
        is_gated = isinstance(error, errors.GatedRepoError)
        is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) and not is_gated
        raise (NoSuchModel if is_unknown else InputError)(_explanation(repo, error)) from None


def _explanation(repo: str, error: BaseException) -> str:
    """One line that says why huggingface_hub failed."""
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
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{repo} is not downloaded and the connection to Hugging Face failed: {first_line or type(error).__name__}"
