"""The `tokenglass fix` command for what the doctor's checks found, where it would help."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenglass.configs import shell
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.diagnostics.doctor.table import group_of
from tokenglass.engine import Backend, Settings
from tokenglass.engine.models.gguf.header import SPLIT_SUFFIX
from tokenglass.engine.worker.handles import jobs

# If one of these fails and the original is sound, the file differs from it in something that fix takes from there.
_MENDED_FROM_AN_ORIGINAL = (
    "file.metadata",
    "weights.finite",
    "weights.stretches",
    "tokenizer.pre",
    "tokenizer.specials",
    "template",
    "quality",
)
_UNKNOWN_ORIGINAL = "REPO"


class Offer(NamedTuple):
    lead: str  # a sentence that leads to the command
    command: str

    def __str__(self) -> str:
        return f"{self.lead}\n{self.command}"


def offer_for_model(
    engine: Backend, settings: Settings, results: Sequence[Result], original: str | None
) -> Offer | None:
    """The offer for the checks of a local model. None if fix would mend nothing that they found in its file.

    `original` is the checkpoint that it was compared with.
    """
    if settings.template:  # those checks were not of the file's template
        results = [result for result in results if group_of(result.id) != "template"]
    unmended = [result for result in results if _needs_an_original(result)]
    if any(result.id == "file.metadata" and result.mendable for result in results):
        unmended = [result for result in unmended if result.id != "file.loads"]
    needs_original = bool(unmended) and not original
    is_unloadable = any(result.id == "file.loads" for result in unmended)  # so that the original's checks could not run
    if not (needs_original or is_unloadable or any(result.mendable for result in results)):
        return None
    path = engine.call(jobs.header, settings).path
    if needs_original:
        return offer_with_original(path, engine.call(jobs.source, settings))
    return Offer("To write a mended copy:", _command(path, original))


def _command(path: Path, original: str | None) -> str:
    """The command that mends a file. The copy goes to the current folder, since the file's may be a cache."""
    stem = SPLIT_SUFFIX.sub("", path.name).removesuffix(".gguf")
    original_flag = ["--original", original] if original else []
    return shell.join(["tokenglass", "fix", str(path.absolute()), *original_flag, "-o", f"./{stem}-fixed.gguf"])


def offer_with_original(path: Path, source: str | None) -> Offer:
    """`source` is the checkpoint that the file names."""
    if source:
        return Offer("If the checkpoint that it names is sound, this writes a mended copy:", _command(path, source))
    lead = f"To write a mended copy, give the checkpoint that it was converted from as {_UNKNOWN_ORIGINAL}:"
    return Offer(lead, _command(path, _UNKNOWN_ORIGINAL))


def _needs_an_original(result: Result) -> bool:
    if result.id == "file.loads":  # llama.cpp may only be too old for a family that is not known
        return bool(result.evidence.get("known_family"))
    is_the_files = result.shows_a_fault and not result.mendable and "setting" not in result.evidence
    return is_the_files and not {result.id, group_of(result.id)}.isdisjoint(_MENDED_FROM_AN_ORIGINAL)
