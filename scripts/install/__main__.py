"""Set up Tokenglass in a virtual environment, with llama.cpp compiled for this machine's GPU.

Run it again at any time: it does only what is left to do.
"""

import argparse
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"Tokenglass needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}.")

from choice import NAMES
from environment import Environment, InstallFailed
from wheels import ROOT

_FAILED = 3
_INTERRUPTED = 130


def backend(text: str) -> str:
    if text.lower() in NAMES:
        return text.lower()
    if not text.startswith("-D"):
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(NAMES)}, and no flag for CMake")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/install", description=__doc__)
    parser.add_argument(
        "--backend", type=backend, help=f"{', '.join(NAMES)}, or CMake's flags as --backend=-D...; it is remembered"
    )
    parser.add_argument(
        "--no-fallback",
        action="store_true",
        help="try no other backend, and install this one even if it does not load on this machine",
    )
    parser.add_argument("--extras", default="", help="the project's extras, such as dev,original")
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="the environment's folder (default: .venv)")
    options = parser.parse_args()
    try:
        environment = Environment(options.venv.absolute())
        environment.install_llama_cpp(options.backend, fallback=not options.no_fallback)
        environment.install_project(options.extras)
    except (InstallFailed, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(_FAILED)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(_INTERRUPTED)


main()
