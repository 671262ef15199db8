"""Compiling llama-cpp-python into a wheel.

pip's cache knows nothing of CMake's flags, so a wheel for the CPU would be taken for any later build. These wheels are
kept by all that shapes them instead, in a folder that `pip cache purge` also empties.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from choice import Build

ROOT = Path(__file__).parents[2]
PACKAGE = "llama-cpp-python"

_LEAN = ROOT / "scripts" / "lean.cmake"
_STEP = re.compile(r"^\s*\[(\d+/\d+|[ \d]{3}%)\]")  # Ninja's count, or Make's
_CMAKE_ERROR = re.compile(r"CMake Error[^\n]*:\n(?P<message>(?:[ \t]*\S[^\n]*\n){1,3})")
_OTHER_ERROR = re.compile(r"^.*(?:\berror(?: \w+)?:|fatal\b|Killed\b).*$", re.MULTILINE | re.IGNORECASE)
_ECHOED_COMMAND = re.compile(r"^\s*(?:\[\d+/\d+\]|FAILED:|Checking|Link |Skipping link|Found link).*\n", re.MULTILINE)


class BuildFailed(Exception):
    """With the reason, in a line."""


def requirement() -> str:
    """The version that Tokenglass pins, as pip takes it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return next(str(line) for line in project["dependencies"] if line.startswith(PACKAGE))


def cmake_flags(build: Build) -> list[str]:
    """The user's own flags come last, and so win."""
    return ["-DGGML_RPC=ON", *build.flags, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]


def cache_folder(python: Path, build: Build) -> Path | None:
    """Where this build's wheel is kept. None if pip's cache is turned off."""
    answer = subprocess.run([python, "-m", "pip", "cache", "dir"], capture_output=True, env=_with_utf8())
    if answer.returncode:
        return None
    compilers = [os.environ.get(name) for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS")]
    shaping = (requirement(), cmake_flags(build), build.toolchain, compilers, _LEAN.read_bytes(), _cpu())
    key = hashlib.sha256(repr(shaping).encode()).hexdigest()[:16]
    return Path(answer.stdout.decode().strip()) / "wheels" / "tokenglass" / key


def _cpu() -> str:
    """What the build is tuned for. Machines with different CPUs may share a home folder."""
    cpuinfo = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return features[0] if features else platform.processor()


def compile_wheel(python: Path, build: Build, folder: Path, log: Path) -> Path:
    """Make the wheel in `folder`, with the compiler's output in `log`. Raises BuildFailed."""
    flags = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_LEAN.as_posix()}", *cmake_flags(build)]
    jobs = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1)}
    environment = jobs | build.environment | _with_utf8() | {"CMAKE_ARGS": shlex.join(flags)}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that no half-written wheel is ever taken
        options = ["--verbose", "--no-deps", "--no-cache-dir", "--no-binary", PACKAGE, "--wheel-dir", scratch]
        if _run_logged([str(python), "-m", "pip", "wheel", *options, requirement()], environment, log):
            raise BuildFailed(first_error(log.read_text(encoding="utf-8")))
        (wheel,) = Path(scratch).iterdir()
        return Path(shutil.move(wheel, folder / wheel.name))


def _with_utf8() -> dict[str, str]:
    return {**os.environ, "PYTHONIOENCODING": "utf-8"}


def _run_logged(command: list[str], environment: dict[str, str], log: Path) -> int:
    """Run a build, show how far it is on a terminal, and return its exit status."""
    with (
        log.open("w", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            step = _STEP.match(line)
            if step and sys.stderr.isatty():
                print(f"  {step[1]}", end="\r", file=sys.stderr, flush=True)
    return process.returncode


def first_error(output: str) -> str:
    """The first error in a build's output: the later ones only pass it up."""
    output = _ECHOED_COMMAND.sub("", output)
    from_cmake = _CMAKE_ERROR.search(output)
    other = _OTHER_ERROR.search(output)
    if from_cmake:
        reason = from_cmake["message"].split("Call Stack")[0]
    elif other:
        reason = other[0]
    else:
        reason = "it gave no reason"
    return " ".join(reason.split())[:300]
