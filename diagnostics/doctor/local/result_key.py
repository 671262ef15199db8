"""The key under which a result on a model's file is remembered. It holds all that can change that result."""

import hashlib
import os
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tokenglass.configs import InputError, Settings, forms
from tokenglass.configs.schema import named
from tokenglass.diagnostics.compare.divergence import REFERENCE
from tokenglass.diagnostics.doctor.table import Check, Need
from tokenglass.engine.models.sources.original import fetch
from tokenglass.engine.text.template_file import read_template
from tokenglass.engine.worker import jobs
from tokenglass.engine.worker.lab import Lab

_PACKAGES = ("tokenglass", "tokenizers", "jinja2", "gguf")
_PACKAGES_OF_THE_ORIGINAL = ("transformers", "torch")
_RUNTIME_VARIABLES = ("GGML_", "LLAMA_")  # how the names of llama.cpp's environment variables begin
_NEVER_READ = ("system", "reasoning_budget")  # by a check whose result is remembered
_SIZES = ("context", "batch", "ubatch")  # a check on the CPU reference chooses its own


def make(
    lab: Lab, check: Check, settings: Settings, quick: bool, tokenizer_json: str | None, original: str | None
) -> str | None:
    """The key of a check's result. None if something that the result depends on cannot be read."""
    if sys.platform == "win32":  # a write through a mapping, as GGUF's editors make, need change no time of a file
        return None
    try:
        parts = [check.id, quick, _software(lab), _model(lab, settings), _settings(lab, check, settings)]
        if tokenizer_json:
            parts.append(_stamp(Path(tokenizer_json)))
        if check.group == "vision":
            parts.append(_stamp(lab.projector(settings)))
        if original and Need.ORIGINAL in check.needs:
            parts.append(_original(lab, original))
    except (InputError, OSError):  # the check itself says what is wrong
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _stamp(file: Path) -> object:
    """A value that differs for a copy of a file, and after any write to it, even one that puts its mtime back."""
    if not file.is_file():
        raise InputError(f"{file} is not a regular file")
    status = file.stat()
    return str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _software(lab: Lab) -> object:
    variables = {name: value for name, value in os.environ.items() if name.startswith(_RUNTIME_VARIABLES)}
    return jobs.build(lab), [_version(package) for package in _PACKAGES], sorted(variables.items())


def _model(lab: Lab, settings: Settings) -> object:
    """The model and its adapters. A fingerprint only samples the weights, so damage may leave it as it was."""
    header = lab.header(settings)
    files = list(header.files)
    for lora in lab.advised(settings).lora:
        file, _scale = forms.adapter(lora)
        files.append(Path(file))
    return header.fingerprint, str(header.path), [_stamp(file) for file in files]


def _settings(lab: Lab, check: Check, settings: Settings) -> object:
    """The values that the check runs with, the model's own defaults, and the source of any other template."""
    used = lab.advised(settings)
    left_out = set(_NEVER_READ)
    if Need.USER_SETTINGS not in check.needs:
        used = used.changed(REFERENCE)
        left_out.update(_SIZES)
    values = {name: getattr(used, name) for name in named("Runtime", "Offload", "Prompt") if name not in left_out}
    defaults = lab.advice(settings).values if settings.model_defaults else None
    templates = []
    if used.template:
        file = Path(used.template).expanduser()
        templates = [_stamp(file), read_template(file, with_tools=False), read_template(file, with_tools=True)]
    return values, defaults, templates


def _original(lab: Lab, spec: str) -> object:
    files = sorted(file for file in fetch(spec, lab.progress).iterdir() if file.is_file())
    return spec, [_stamp(file) for file in files], [_version(package) for package in _PACKAGES_OF_THE_ORIGINAL]
