"""The user's own server: started on a free port, awaited, and always stopped."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import IO, Self

import httpx
import psutil

from tokenglass.configs import InputError, one_line
from tokenglass.engine.backend import Listener, ignore
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.events import Progress
from tokenglass.engine.remote.command_secrets import public_log

_GRACE_SECONDS = 3  # between asking a server to end and ending it
_POLL_SECONDS = 0.05
_HEALTH_SECONDS = 2  # for an answer to each request of a health check
_LOG_TAIL_BYTES = 2000
_LOG_TAIL_LINES = 3

# Runs the command in $1 beside a subshell that waits for the end of our pipe, and then ends the whole process group.
# So the server goes however Tokenglass does.
_END_GROUP_WITH_PIPE = f"trap '' TERM; read _ <&3; kill -TERM 0; sleep {_GRACE_SECONDS}; kill -KILL 0"
_GUARD_SCRIPT = f'exec 3<&0; ({_END_GROUP_WITH_PIPE}) & eval "$1" </dev/null'

_FLAG_VALUE = r"-?\d+|\w[\w,.:]*"
_BEFORE_PORT_OR_AT_END = re.compile(r"(?=\s--port\b)|$")


class LaunchedServer:
    """A server that runs inside a `with`.

    `command` is the user's own line for the shell, with {port} in it. `timeout` is the seconds that it may take to
    answer.
    """

    def __init__(self, command: str, timeout: float, listener: Listener = ignore) -> None:
        if "{port}" not in command:
            raise InputError('--launch needs {port} in its command, as in "llama-server -m model.gguf --port {port}"')
        self.command = command
        self.running = command  # the command that was last started, which may have other flags
        self._timeout = timeout
        self._listener = listener
        self._process: subprocess.Popen[bytes] | None = None
        self._port = _free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    @property
    def line(self) -> str:
        """The user's command with the port filled in."""
        return self._with_port(self.command)

    def given(self, *flags: str) -> str | None:
        """The last value that the command has for a flag with these spellings. It is empty if the flag has none."""
        values: list[str] = re.findall(_flag_pattern(flags), self.command)
        return values[-1] if values else None

    def changed(self, values: dict[tuple[str, ...], str | None]) -> str:
        """The command with other values for flags, each given with its spellings. None leaves a flag out."""
        command = self.command
        for flags, value in values.items():
            command = re.sub(_flag_pattern(flags), "", command)
            if value:
                command = _BEFORE_PORT_OR_AT_END.sub(f" {flags[0]} {value}", command, count=1)
        return command

    def start(self, command: str | None = None) -> None:
        """Start the server, or another `command` at the same address, and wait until it answers.

        A server that is running is stopped first. Raises NeverCameUp.
        """
        self.stop()
        self.running = command or self.command
        with tempfile.TemporaryFile() as log:
            self._process = _spawn(self._with_port(self.running), log)
            try:
                self._wait_until_up(self._process, log)
            except BaseException:
                self.stop()
                raise

    def answers(self) -> bool:
        """Whether the server is ready. While it loads, llama-server lists its model but is not healthy."""
        with suppress(httpx.HTTPError), httpx.Client(timeout=_HEALTH_SECONDS, trust_env=False, verify=False) as client:
            return all(client.get(self.url + path).status_code < 500 for path in ("/health", "/v1/models"))
        return False

    def stop(self) -> None:
        """End the server and all that it started: first by asking, and then by force."""
        process = self._process
        self._process = None
        if not process:
            return
        descendants: list[psutil.Process] = []
        with suppress(psutil.Error):  # some servers put their runners in groups of their own
            descendants = psutil.Process(process.pid).children(recursive=True)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        with suppress(OSError, AttributeError), process:  # Windows has no killpg
            process.kill()
            os.killpg(process.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _with_port(self, command: str) -> str:
        return command.replace("{port}", str(self._port))

    def _wait_until_up(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        deadline = time.monotonic() + self._timeout
        while not self.answers():
            self._listener(Progress("Waiting for the server"))
            status = process.poll()
            if status is not None or time.monotonic() > deadline:
                raise self._never_came_up(status, log)
            time.sleep(_POLL_SECONDS)

    def _never_came_up(self, status: int | None, log: IO[bytes]) -> NeverCameUp:
        """The error for a server that ended with `status`, or that is still running but has not answered."""
        if status is None:
            outcome = f"gave no answer in {self._timeout:g} s (--timeout)"
        elif status == 0:
            outcome = "ended with status 0 (it must stay in the foreground)"
        else:
            outcome = f"ended with status {status}"
        message = f"the server never came up: it {outcome}"
        last_lines = self._last_lines(log)
        if last_lines:
            message += f": {one_line('; '.join(last_lines), 400)}"
        return NeverCameUp(message)

    def _last_lines(self, log: IO[bytes]) -> list[str]:
        """The end of what the server printed, without its command's secrets."""
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - _LOG_TAIL_BYTES))
        text = public_log(log.read().decode(errors="replace"), self.running)
        return [line for line in text.splitlines() if line.strip()][-_LOG_TAIL_LINES:]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return int(listening.getsockname()[1])


def _spawn(line: str, log: IO[bytes]) -> subprocess.Popen[bytes]:
    """Run a line of the shell in a session of its own, with all its output in `log`."""
    posix = os.name == "posix"
    arguments = ["/bin/sh", "-c", _GUARD_SCRIPT, "sh", line] if posix else line
    return subprocess.Popen(
        arguments, shell=not posix, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
    )


def _flag_pattern(spellings: tuple[str, ...]) -> str:
    """A pattern for a flag, with the space before it. Its one group is the flag's value, if that has one."""
    return rf"\s(?:{'|'.join(spellings)})(?:[ =]+({_FLAG_VALUE}))?(?![\w-])"
