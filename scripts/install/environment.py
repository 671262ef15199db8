"""A virtual environment, and what is installed in it."""

import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import wheels
from choice import AUTO, BUILD_RECORD, GPU_LIBRARY, NEEDS, Build, Choice, choose, plain_build
from wheels import ROOT, BuildFailed


class InstallFailed(Exception):
    pass


@dataclass
class Record:
    """What earlier runs did. `tokenglass devices` shows the failures."""

    asked: str = AUTO
    flags: list[str] | None = None  # of the build that is installed
    failures: dict[str, str] = field(default_factory=dict)  # the message for each build that failed, by its name
    project: str = ""  # a digest of what pip was last given


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = sysconfig.get_paths("venv", {"base": str(folder), "platbase": str(folder)})
        self.python = Path(paths["scripts"]) / ("python.exe" if os.name == "nt" else "python")
        self._packages = Path(paths["platlib"])
        self._record_file = folder / BUILD_RECORD
        self.record = Record()
        if not (self._packages / "pip").is_dir():
            self._create()
        with suppress(FileNotFoundError):
            self.record = Record(**json.loads(self._record_file.read_bytes()))

    def _create(self) -> None:
        if self.python.exists() and not self._packages.exists():
            raise InstallFailed(f"{self.folder} was made by another version of Python: use that one, or delete it.")
        if subprocess.run([sys.executable, "-m", "venv", self.folder]).returncode:
            raise InstallFailed(f"Python could not make a virtual environment in {self.folder}.")

    def install_project(self, extras: str) -> None:
        wanted = f"{ROOT}[{extras}]" if extras else str(ROOT)
        digest = hashlib.sha256(os.fsencode(wanted) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
        if digest != self.record.project:
            say("Installing Tokenglass.")
            self._pip("install", "--editable", wanted)
            self.record.project = digest
            self._save_record()

    def install_llama_cpp(self, asked_now: str | None, *, fallback: bool = True) -> None:
        """Install the best build that works, unless the one that is there will do."""
        if asked_now:
            self.record.asked = asked_now
            self.record.failures = {}  # to ask is to try again
        elif self._has_gpu_backend():
            return
        choice = choose(self.record.asked)
        if choice.lacking and not choice.builds and not fallback:
            raise InstallFailed(_lacking_message(choice))
        untried = [build for build in choice.builds if build.name not in self.record.failures]
        if not asked_now and not untried and self._libraries():
            return
        if choice.lacking:
            say(_lacking_message(choice))
        if not any(self._try(build, choice, fallback=fallback) for build in untried):
            self._fall_back(gpu_was_wanted=bool(choice.lacking or choice.builds))
        self._save_record()

    def _try(self, build: Build, choice: Choice, *, fallback: bool) -> bool:
        try:
            self._install(build, f"the {choice.maker} GPU, with {build.name}" if choice.maker else build.name)
            if fallback:  # without it, the build may be meant for another machine, as in a container's image
                self._require_loading(build)
        except BuildFailed as failure:
            message = self._failure_message(build, failure)
            if not fallback:
                raise InstallFailed(message) from None
            say(message)
            self.record.failures[build.name] = message
            return False
        return True

    def _fall_back(self, *, gpu_was_wanted: bool) -> None:
        """Install the plain build. Where a GPU was wanted, a build that is already there is kept instead."""
        build = plain_build()
        if gpu_was_wanted and self._libraries():
            say("The build that was installed before stays.")
            return
        if gpu_was_wanted and sys.stdin.isatty():
            say(f"Press Enter to build for {build.name} meanwhile, or Ctrl+C to see to that first.")
            sys.stdin.readline()
        try:
            self._install(build, build.name)
            self._require_loading(build)
        except BuildFailed as failure:
            raise InstallFailed(
                f"llama.cpp could not be built: {failure}\nThe whole output is in {self._log(build)}.\n"
                "It needs a C++ compiler. docs/install.md has prebuilt wheels, which need none."
            ) from None

    def _install(self, build: Build, target: str) -> None:
        """Raises BuildFailed, and then leaves the earlier build as it was."""
        flags = wheels.cmake_flags(build)
        if flags == self.record.flags and self._libraries():
            return
        cache = wheels.cache_folder(self.python, build)
        wheel = next(cache.glob("*.whl"), None) if cache else None
        if wheel:
            say(f"Installing llama.cpp for {target}, as it was compiled before.")
        else:
            say(f"Compiling llama.cpp for {target}. That takes some minutes.")
            wheel = wheels.compile_wheel(self.python, build, cache or self.folder / "wheel", self._log(build))

        self._uninstall_llama_cpp()
        self._pip("install", str(wheel))
        self.record.flags = flags

    def _require_loading(self, build: Build) -> None:
        """Remove a build that does not load, and raise BuildFailed."""
        loading = subprocess.run([self.python, "-P", "-c", "import llama_cpp.mtmd_cpp"], capture_output=True)
        if loading.returncode:
            self._uninstall_llama_cpp()
            self._log(build).write_bytes(loading.stderr)
            last_lines = loading.stderr.decode(errors="replace").splitlines() or ["it crashed"]
            raise BuildFailed(f"it does not load: {last_lines[-1]}")

    def _uninstall_llama_cpp(self) -> None:
        self.record.flags = None
        if (self._packages / "llama_cpp").exists():
            self._pip("uninstall", "--yes", wheels.PACKAGE)

    def _failure_message(self, build: Build, failure: BuildFailed) -> str:
        lines = [f"The build for {build.name} failed: {failure}", f"The whole output is in {self._log(build)}."]
        if build.name in NEEDS:
            lines.append(f"It needs {NEEDS[build.name]}.")
            lines.append(f"To try again, in the clone: python scripts/install --backend {build.name.lower()}")
        return "\n".join(lines)

    def _log(self, build: Build) -> Path:
        name = re.sub(r"\W+", "-", build.name.lower()).strip("-")[:40]
        return self.folder / f"build-for-{name}.log"

    def _libraries(self) -> list[str]:
        """The names of llama.cpp's libraries, if the pinned version is installed with the one that images need."""
        version = wheels.requirement().partition("==")[2]
        names = [file.name for file in self._packages.glob("llama_cpp/lib/*")]
        is_pinned = (self._packages / f"llama_cpp_python-{version}.dist-info").exists()
        return names if is_pinned and any("mtmd" in name for name in names) else []

    def _has_gpu_backend(self) -> bool:
        return any(GPU_LIBRARY.search(name) for name in self._libraries())

    def _pip(self, *arguments: str) -> None:
        if subprocess.run([self.python, "-m", "pip", "--quiet", *arguments]).returncode:
            raise InstallFailed(f"pip could not {arguments[0]} {arguments[-1]}.")

    def _save_record(self) -> None:
        self._record_file.write_text(json.dumps(asdict(self.record)))


def _lacking_message(choice: Choice) -> str:
    needs = "\n".join(f"  {backend} needs {NEEDS[backend]}." for backend in choice.lacking)
    if not choice.maker:
        return f"Its compiler was not found.\n{needs}"
    outcome = "would be faster with" if choice.builds else "cannot be used without"
    return f"The {choice.maker} GPU {outcome} a toolchain that was not found. Install it, and run this again.\n{needs}"
