"""The user's own server: started on a free port, awaited, and always stopped."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import Self

import httpx
import psutil

from tokenglass.configs import InputError, one_line
from tokenglass.engine.backend import Listener, ignore
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.events import Progress
from tokenglass.engine.remote.command_secrets import public_log

_GRACE = 3  # seconds between asking it to end and ending it
# The subshell waits for the end of our pipe, so the server's group goes however Tokenglass does.
_GUARD = f"""exec 3<&0; (trap '' TERM; read _ <&3; kill -TERM 0; sleep {_GRACE}; kill -KILL 0) & eval "$1" </dev/null"""


class Launched:
    """`command` is the user's own line for the shell. `timeout` is the seconds that it may take to answer."""

    def __init__(self, command: str, timeout: float, listener: Listener = ignore) -> None:
        if "{port}" not in command:
            raise InputError('--launch needs {port} in its command, as in "llama-server -m model.gguf --port {port}"')
        self.command, self._timeout, self._listener = command, timeout, listener
        self._process: subprocess.Popen[bytes] | None = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    @property
    def line(self) -> str:
        return self.command.replace("{port}", str(self._port))

    def given(self, *flags: str) -> str | None:
        """The value that the command has for a flag with these spellings."""
        return next(reversed(re.findall(_pattern(flags), self.command)), None)

    def changed(self, values: dict[tuple[str, ...], str | None]) -> str:
        """The command with other values for flags, each given with its spellings. None leaves one out."""
        command = self.command
        for flags, value in values.items():
            added = f" {flags[0]} {value}" if value else ""
            command = re.sub(r"(?=\s--port\b)|$", added, re.sub(_pattern(flags), "", command), count=1)
        return command

    def start(self, command: str | None = None) -> None:
        """A server that is running is stopped first. The address stays."""
        self.stop()
        self.running = command or self.command
        line, posix = self.running.replace("{port}", str(self._port)), os.name == "posix"
        with tempfile.TemporaryFile() as log:
            self._process = process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", line] if posix else line,
                shell=not posix, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
            deadline = time.monotonic() + self._timeout
            try:
                while not self.answers():
                    self._listener(Progress("Waiting for the server"))
                    if (status := process.poll()) is not None or time.monotonic() > deadline:
                        log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                        said = public_log(log.read().decode(errors="replace"), self.running)
                        last = [each for each in said.splitlines() if each.strip()][-3:]
                        how = (
                            f"gave no answer in {self._timeout:g} s (--timeout)"
                            if status is None
                            else f"ended with status {status}" + " (it must stay in the foreground)" * (status == 0)
                        )
                        raise NeverCameUp(
                            f"the server never came up: it {how}" + f": {one_line('; '.join(last), 400)}" * bool(last)
                        )
                    time.sleep(0.05)
            except BaseException:
                self.stop()
                raise

    def answers(self) -> bool:
        """While it loads, llama-server lists its model but is not healthy."""
        with suppress(httpx.HTTPError), httpx.Client(timeout=2, trust_env=False, verify=False) as client:
            return all(client.get(self.url + path).status_code < 500 for path in ("/health", "/v1/models"))
        return False

    def stop(self) -> None:
        process, self._process = self._process, None
        if not process:
            return
        family: list[psutil.Process] = []
        with suppress(psutil.Error):  # some servers put their runners in groups of their own
            family = psutil.Process(process.pid).children(recursive=True)
        for each in family:
            with suppress(psutil.Error):
                each.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        for each in family:
            with suppress(psutil.Error):
                each.kill()
        with suppress(OSError, AttributeError), process:
            process.kill()
            os.killpg(process.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _pattern(flags: tuple[str, ...]) -> str:
    return rf"\s(?:{'|'.join(flags)})(?:[ =]+(-?\d+|\w[\w,.:]*))?(?![\w-])"
