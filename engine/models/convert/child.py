"""The steps of a conversion that run in a process of their own: pip, torch and the quantiser. See `steps.run`."""

import os
import runpy
import sys
import threading


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def pip(*arguments: str) -> None:
    sys.argv[1:] = arguments
    runpy.run_module("pip", run_name="__main__")


def save_again(folder: str, output: str) -> None:
    """Old checkpoints hold buffers, such as GPT-2's attention masks, that llama.cpp's converter stops at."""
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False).save_pretrained(output)


def script(path: str, *arguments: str) -> None:
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


def quantise(*arguments: str) -> None:
    from tokenglass.engine.native.quantise import quantise

    quantise(*arguments)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    globals()[sys.argv[1]](*sys.argv[2:])
