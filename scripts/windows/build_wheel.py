"""Put the wheel that CMAKE_ARGS cross-compiles into a folder, under a name that pip takes on Windows."""

import shutil
import sys
from pathlib import Path

import wheels
from choice import Build

folder = Path(sys.argv[1])
python = Path(sys.executable)
build = Build("Windows")
cache = wheels.cache_folder(python, build) or folder / "wheel"
log = folder / "build.log"
try:
    wheel = next(cache.glob("*.whl"), None) or wheels.compile_wheel(python, build, cache, log)
except wheels.BuildFailed as failure:
    sys.exit(f"llama.cpp could not be built for Windows: {failure}\nThe whole output is in {log}.")
name, _, _platform = wheel.name.rpartition("-")
shutil.copy(wheel, folder / f"{name}-win_amd64.whl")
