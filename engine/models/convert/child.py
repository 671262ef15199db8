"""The steps of a conversion that run in a process of their own: pip, torch and the quantiser. See `steps.run`."""

import os
import runpy
import sys
import threading
from collections.abc import Callable
from typing import BinaryIO

from tokenglass.engine.system.children import take_stdin


def pip(*arguments: str) -> None:
    sys.argv[1:] = arguments
    runpy.run_module("pip", run_name="__main__")


def save_again(folder: str, output: str) -> None:
    """Load a checkpoint with transformers and save it anew.

    That drops the buffers of old checkpoints, such as GPT-2's attention masks, at which llama.cpp's converter stops.
    """
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    model.save_pretrained(output)


def script(path: str, *arguments: str) -> None:
    """Run a Python file as `python FILE ARGUMENTS` would."""
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


def quantise(*arguments: str) -> None:
    from tokenglass.engine.native.quantise import quantise

    quantise(*arguments)


_STEPS: dict[str, Callable[..., None]] = {"pip": pip, "save_again": save_again, "script": script, "quantise": quantise}


def _end_with_parent(pipe: BinaryIO) -> None:
    """Exit when the pipe closes. The parent writes nothing to it, so that is when it ends, however it does."""
    os.read(pipe.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_parent, args=(take_stdin(),), daemon=True).start()
    step, *arguments = sys.argv[1:]
    _STEPS[step](*arguments)


if __name__ == "__main__":
    main()
