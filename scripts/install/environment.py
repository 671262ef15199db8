"""A virtual environment, and what is installed in it."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import wheels
from choice import AUTO, BUILD_RECORD, GPU_LIBRARY, NEEDS, Build, Choice, choose, plain_build
from wheels import ROOT, BuildFailed

_LOADERS_PREFIX = re.compile(r".*Failed to load shared library '.*?': ")  # before the system's own reason


class InstallFailed(Exception):
    pass


@dataclass
class Record:
    """What earlier runs did. `tokenglass devices` shows the failures."""

    asked: str = AUTO
    failures: dict[str, str] = field(default_factory=dict)  # the message for each build that failed, by its name
    project: str = ""  # a digest of what pip was last given


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "Scripts" / "python.exe" if os.name == "nt" else folder / "bin" / "python"
        if not self.python.with_stem("pip").exists():
            self._create()
        self._packages = next(folder.glob("Lib/site-packages" if os.name == "nt" else "lib/python*/site-packages"))
        self._record_file = folder / BUILD_RECORD
        self.record = Record()
        with suppress(FileNotFoundError, ValueError, TypeError):  # without it, only a choice of backend is lost
            self.record = Record(**json.loads(self._record_file.read_bytes()))

    def _create(self) -> None:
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
            say(f"Installed. The command is {self.python.with_stem('tokenglass')}")

    def install_llama_cpp(self, asked_now: str | None, *, fallback: bool = True) -> None:
        """Install the best build that works. Unless a backend is asked for now, one that is there may do."""
        if asked_now:
            self.record.asked = asked_now
            self.record.failures = {}  # to ask is to try again
        choice = choose(self.record.asked)
        untried = [build for build in choice.builds if build.name not in self.record.failures]
        could_be_better = bool(untried) and not self._has_gpu_backend()
        if asked_now or could_be_better or not self._libraries():
            self._install_best(choice, untried, fallback=fallback)
            self._save_record()

    def _install_best(self, choice: Choice, builds: list[Build], *, fallback: bool) -> None:
        if choice.lacking and not choice.builds and not fallback:
            raise InstallFailed(_lacking_message(choice))
        if choice.lacking:
            say(_lacking_message(choice))
        for build in builds:
            target = f"the {choice.maker} GPU, with {build.name}" if choice.maker else build.name
            try:
                # Without a fallback the build may be meant for another machine, as in a container's image.
                self._install(build, target, must_load=fallback)
                return
            except BuildFailed as failure:
                message = self._failure_message(build, failure)
                if not fallback:
                    raise InstallFailed(message) from None
                say(message)
                self.record.failures[build.name] = message
        self._fall_back(gpu_was_wanted=bool(choice.lacking or choice.builds))

    def _fall_back(self, *, gpu_was_wanted: bool) -> None:
        """Install the plain build. Where a GPU was wanted, a build that is already there is kept instead."""
        build = plain_build()
        if gpu_was_wanted and self._libraries():
            kind = "a GPU" if self._has_gpu_backend() else "the CPU"
            say(f"The build that was installed before stays. It is for {kind}.")
            return
        if gpu_was_wanted and sys.stdin.isatty():
            say(f"Press Enter to build for {build.name} meanwhile, or Ctrl+C to see to that first.")
            sys.stdin.readline()
        try:
            self._install(build, build.name, must_load=True)
        except BuildFailed as failure:
            raise InstallFailed(
                f"llama.cpp could not be built: {failure}\nThe whole output is in {self._log(build)}.\n"
                "It needs a C++ compiler. docs/install.md has prebuilt wheels, which need none."
            ) from None

    def _install(self, build: Build, target: str, *, must_load: bool) -> None:
        """Raises BuildFailed, and then leaves the earlier build as it was."""
        cache = wheels.cache_folder(self.python, build)
        wheel = next(cache.glob("*.whl"), None) if cache else None
        if wheel and self._is_installed(wheel):
            return
        if wheel:
            say(f"Installing llama.cpp for {target}, as it was compiled before.")
        else:
            say(f"Compiling llama.cpp for {target}. That takes some minutes.")
            wheel = wheels.compile_wheel(self.python, build, cache or self.folder / "wheel", self._log(build))
        if must_load:
            self._require_loading(wheel, self._log(build))
        self._pip("install", "--force-reinstall", "--no-deps", str(wheel))
        self.record.project = ""  # installing that again brings whatever this version needs

    def _require_loading(self, wheel: Path, log: Path) -> None:
        """Load a wheel's libraries from a folder of their own. Raises BuildFailed."""
        with tempfile.TemporaryDirectory() as folder:
            self._pip("install", "--no-compile", "--no-warn-conflicts", "--target", folder, str(wheel))
            loading = subprocess.run([self.python, "-c", "import llama_cpp.mtmd_cpp"], cwd=folder, capture_output=True)
        if loading.returncode:
            log.write_bytes(loading.stderr)
            last_lines = loading.stderr.decode(errors="replace").splitlines() or ["it crashed"]
            raise BuildFailed(f"it does not load: {_LOADERS_PREFIX.sub('', last_lines[-1])}")

    def _is_installed(self, wheel: Path) -> bool:
        """pip notes the file that it installed a package from."""
        notes = self._packages.glob("llama_cpp_python-*/direct_url.json")
        return any(json.loads(note.read_bytes())["url"] == wheel.as_uri() for note in notes)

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
    needs = "\n".join(f"  For {backend}: {NEEDS[backend]}." for backend in choice.lacking)
    if not choice.maker:
        return f"The toolchain for {choice.lacking[0]} was not found. Install it, and run this again.\n{needs}"
    if choice.builds:
        lead = f"The {choice.maker} GPU may be faster with a toolchain that was not found."
        return f"{lead}\n{needs}\nWith it, run: python scripts/install --backend {choice.lacking[0].lower()}"
    return f"The {choice.maker} GPU needs a toolchain that was not found. Install one, and run this again.\n{needs}"
