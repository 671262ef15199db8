"""llama.cpp's quantiser. It cannot be cancelled, so it runs in a process of its own."""

import ctypes
import os

from tokenglass.engine.native.lib import captured, listeners, llama, reason
from tokenglass.engine.system.machine import usable_cores


def quantise(source: str, output: str, file_type: str) -> None:
    """Prints llama.cpp's log, and exits with the reason if it fails."""
    params = llama.llama_model_quantize_default_params()
    params.ftype = int(file_type)
    params.nthread, params.allow_requantize = usable_cores(), True  # gpt-oss is published with MXFP4 experts
    listeners.append(lambda line: print(line.text, flush=True))
    with captured() as log:
        if llama.llama_model_quantize(os.fsencode(source), os.fsencode(output), ctypes.byref(params)):
            raise SystemExit(reason(log))
