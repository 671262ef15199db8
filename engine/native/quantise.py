"""llama.cpp's quantiser. It cannot be cancelled, so it runs in a process of its own."""

import ctypes
import os

from tokenglass.engine.native.lib import llama
from tokenglass.engine.native.log import capture_log, first_error, log_listeners
from tokenglass.engine.system.machine import usable_cores


def quantise(source: str, output: str, file_type: str) -> None:
    """Write `source` again with the llama_ftype of this number. It prints the log, and exits with a failure's cause."""
    params = llama.llama_model_quantize_default_params()
    params.ftype = int(file_type)
    params.nthread = usable_cores()
    params.allow_requantize = True  # gpt-oss is published with MXFP4 experts
    log_listeners.append(lambda line: print(line.text, flush=True))
    with capture_log() as log:
        status = llama.llama_model_quantize(os.fsencode(source), os.fsencode(output), ctypes.byref(params))
    if status:
        raise SystemExit(first_error(log))
