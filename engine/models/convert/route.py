"""Which converter takes a checkpoint, ours or llama.cpp's, and the quantiser after it."""

from collections.abc import Callable
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models.checkpoint import PROJECTOR, Source
from tokenglass.engine.models.convert import steps, upstream, writer
from tokenglass.engine.models.gguf.formats import FILE_TYPE_NUMBERS
from tokenglass.engine.models.progress import ReportProgress

_WRITTEN_DIRECTLY = ("Q8_0", "F16", "F32", PROJECTOR)  # by both converters; the quantiser makes the other types


def needs_upstream(source: Source, check: Callable[[Source], object] = writer.prepare) -> bool:
    """Whether our converter refuses a checkpoint at `check`, so that it must go to llama.cpp's.

    If that one cannot be used either, this raises an InputError that says what to do.
    """
    try:
        check(source)
    except writer.UnsupportedCheckpoint as error:
        if upstream.installed():
            return True
        raise InputError(
            f"{source} needs llama.cpp's convert_hf_to_gguf.py, because {error.reason}: "
            "install the `original` extra (pip install '.[original]' in Tokenglass's folder), "
            f"or use a GGUF of it, such as a repository named {source.name}-GGUF"
        ) from None
    return False


def make(source: Source, quant: str, output: Path, progress: ReportProgress) -> None:
    """Write the GGUF. The folder of `output` is for this conversion alone."""
    if quant in _WRITTEN_DIRECTLY:
        convert = upstream.convert if needs_upstream(source) else writer.convert
        convert(source, quant, output, progress)
        return

    unquantised = output.with_name("unquantised")
    if needs_upstream(source):
        upstream.convert(source, "auto", unquantised, progress)
    else:
        writer.convert(source, "F16", unquantised, progress)
    label = f"Quantising {source.name} to {quant}"
    steps.run(label, progress, "quantise", unquantised, output, FILE_TYPE_NUMBERS[quant])
