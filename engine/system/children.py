"""Tokenglass's own child processes: how one starts, how it watches its parent, and what its exit status means."""

import os
import signal
import subprocess
import sys
from typing import Any, BinaryIO

_STDIN = 0

# Windows has no signals. A process that crashes there ends with the exception's code, or with 3 after abort().
_WINDOWS_CRASHES = {
    3: "abort",
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC0000409: "abort",
}
_WINDOWS_FIRST_EXCEPTION = 0x80000000
_WINDOWS_CONSOLE_CLOSED = 0xC000013A


def start_python(arguments: list[str], environment: dict[str, str], **options: Any) -> "subprocess.Popen[Any]":
    """Start this environment's Python, where Ctrl+C does not reach it: that is the parent's to interpret."""
    command = [sys.executable, "-P", *arguments]  # -P keeps the current folder off sys.path
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real one, whose memory and time would go unseen.
        command[0] = sys._base_executable  # type: ignore[attr-defined]
        environment = environment | {"__PYVENV_LAUNCHER__": sys.executable}
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def take_stdin() -> BinaryIO:
    """In a child: the pipe from its parent. Standard input is empty from here on.

    On Windows a library that is being loaded asks about standard input, and waits for ever if a thread is reading it.
    """
    pipe = os.fdopen(os.dup(_STDIN), "rb")
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), _STDIN)
    return pipe


def ending(status: int) -> str:
    """How a child ended, such as "SIGSEGV" or "exit status 1"."""
    if sys.platform == "win32" and crashed(status):
        return _WINDOWS_CRASHES.get(status, f"exception 0x{status:08X}")
    return f"exit status {status}" if status >= 0 else signal.Signals(-status).name


def crashed(status: int) -> bool:
    """Whether a fault of its own ended a child."""
    if sys.platform == "win32":
        return status in _WINDOWS_CRASHES or (status >= _WINDOWS_FIRST_EXCEPTION and status != _WINDOWS_CONSOLE_CLOSED)
    return status in (-signal.SIGILL, -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGBUS)


def is_native_crash(error: OSError) -> bool:
    """Whether this is a crash inside a library. On Windows, ctypes turns one into an error and carries on."""
    if sys.platform == "win32":
        return str(error).startswith("exception: ") or (error.winerror or 0) < 0
    return False
