"""The user's own server: started on a free port, awaited, and always stopped."""

import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self

import httpx

from tokenglass.configs import InputError, one_line, paths
from tokenglass.engine.backend import Listener, ignore
from tokenglass.engine.errors import NeverCameUp
from tokenglass.engine.events import Progress
from tokenglass.engine.remote.command_line import PORT, CommandLine
from tokenglass.engine.remote.command_secrets import public_log
from tokenglass.engine.remote.shell_process import ShellProcess

_POLL_SECONDS = 0.05
_HEALTH_SECONDS = 2  # for an answer to each request of a health check
_LINES_QUOTED = 3  # from the end of the log, in an error
_LOG_BLOCK_BYTES = 1 << 20
_LOGS_KEPT = 20


class LaunchedServer:
    """A server that runs inside a `with`.

    `command` is the user's own line for the shell, with {port} in it. `timeout` is the seconds that it may take to
    answer.
    """

    def __init__(self, command: str, timeout: float, listener: Listener = ignore) -> None:
        if PORT not in command:
            raise InputError('--launch needs {port} in its command, as in "llama-server -m model.gguf --port {port}"')
        self.command = CommandLine(command)
        self.running = command  # the command that was last started, which may have other flags
        self._timeout = timeout
        self._listener = listener
        self._process: ShellProcess | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="tokenglass-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name) / "log"  # of the last start
        self._port = _free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    @property
    def line(self) -> str:
        """The user's command with the port filled in."""
        return self._with_port(self.command.text)

    def start(self, command: str | None = None) -> None:
        """Start the server, or another `command` at the same address, and wait until it answers.

        A server that is running is stopped first. Raises NeverCameUp.
        """
        self.stop()
        self.running = command or self.command.text
        with self._log.open("wb") as log:
            self._process = ShellProcess(self._with_port(self.running), log)
        try:
            self._wait_until_up(self._process)
        except BaseException:
            self.stop()
            raise

    def read_log(self) -> Iterator[bytes]:
        """All that the server has printed since it was last started, without its command's secrets."""
        with self._log.open("rb") as log:
            for lines in iter(partial(log.readlines, _LOG_BLOCK_BYTES), []):
                yield public_log(b"".join(lines).decode(errors="replace"), self.running).encode()

    def keep_log(self) -> Path | None:
        """Save that where it outlasts the command, and delete the oldest of such logs. None if it cannot be saved."""
        folder = paths.logs_dir()
        path = folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.log"
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with path.open("wb") as file:
                file.writelines(self.read_log())
            for old in sorted(folder.glob("*.log"))[:-_LOGS_KEPT]:
                old.unlink(missing_ok=True)
        except OSError:
            return None
        return path

    def answers(self) -> bool:
        """Whether the server is ready. While it loads, llama-server lists its model but is not healthy."""
        with suppress(httpx.HTTPError), httpx.Client(timeout=_HEALTH_SECONDS, trust_env=False, verify=False) as client:
            return all(client.get(self.url + path).status_code < 500 for path in ("/health", "/v1/models"))
        return False

    def stop(self) -> None:
        """End the server and all that it started."""
        process = self._process
        self._process = None
        if process:
            process.stop()

    def __enter__(self) -> Self:
        try:
            self.start()
        except NeverCameUp as error:
            error.log = self.keep_log()
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()

    def _with_port(self, command: str) -> str:
        return command.replace(PORT, str(self._port))

    def _wait_until_up(self, process: ShellProcess) -> None:
        deadline = time.monotonic() + self._timeout
        while not self.answers():
            self._listener(Progress("Waiting for the server"))
            status = process.poll()
            if status is not None or time.monotonic() > deadline:
                raise self._never_came_up(status)
            time.sleep(_POLL_SECONDS)

    def _never_came_up(self, status: int | None) -> NeverCameUp:
        """The error for a server that ended with `status`, or that is still running but has not answered."""
        if status is None:
            outcome = f"gave no answer in {self._timeout:g} s (--timeout)"
        elif status == 0:
            outcome = "ended with status 0 (it must stay in the foreground)"
        else:
            outcome = f"ended with status {status}"
        last_lines: deque[str] = deque(maxlen=_LINES_QUOTED)
        for block in self.read_log():
            last_lines.extend(line for line in block.decode().splitlines() if line.strip())
        return NeverCameUp(outcome, status, one_line("; ".join(last_lines), 400))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return int(listening.getsockname()[1])
