"""Which converter takes a checkpoint, and the quantiser after it."""

from collections.abc import Callable
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models.checkpoint import PROJECTOR, Source
from tokenglass.engine.models.convert import steps, upstream, writer
from tokenglass.engine.models.gguf.formats import FILE_TYPES
from tokenglass.engine.models.progress import Progress

WRITTEN = ("Q8_0", "F16", "F32")  # by both converters; the library makes the other types


def is_ours(source: Source, check: Callable[[Source], object] = writer.prepare) -> bool:
    """Whether our converter passes `check`. If neither converter can be used, this says what to do."""
    try:
        check(source)
    except writer.NotOurs as error:
        if upstream.installed():
            return False
        install = "install the `original` extra (pip install '.[original]' in Tokenglass's folder)"
        other = f"or use a GGUF of it, such as a repository named {source.name}-GGUF"
        raise InputError(
            f"{source} needs llama.cpp's convert_hf_to_gguf.py, because {error.reason}: {install}, {other}"
        ) from None
    return True


def make(source: Source, quant: str, output: Path, progress: Progress) -> None:
    """Write the GGUF. The folder of `output` is for this conversion alone."""
    direct = quant in (*WRITTEN, PROJECTOR)
    first = output if direct else output.with_name("unquantised")
    if is_ours(source):
        writer.convert(source, quant if direct else "F16", first, progress)
    else:
        upstream.convert(source, quant if direct else "auto", first, progress)
    if not direct:
        number = next(number for number, name in FILE_TYPES.items() if name == quant)
        steps.run(f"Quantising {source.name} to {quant}", progress, "quantise", first, output, number)
