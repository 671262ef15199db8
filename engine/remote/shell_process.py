"""A line of the shell whose processes all end when it is stopped, or when Tokenglass ends, however that happens."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import IO

import psutil

_GRACE_SECONDS = 3  # between asking a server to end and ending it

if sys.platform == "win32":
    from tokenglass.engine.native.job_object import JobObject

    _CREATE_SUSPENDED = 0x4

    class _Group:
        def __init__(self, line: str, log: IO[bytes]) -> None:
            """The shell is held until it is in the job, so that nothing it starts is outside."""
            flags = _CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
            self.shell = subprocess.Popen(
                line, shell=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log, creationflags=flags
            )
            try:
                self._job = JobObject(self.shell.pid)
                psutil.Process(self.shell.pid).resume()
            except BaseException:
                self.shell.kill()
                raise

        def kill(self) -> None:
            self._job.close()

else:
    # Runs the command in $1 beside a subshell that waits for the end of our pipe, and then ends the process group.
    _END_GROUP_WITH_PIPE = f"trap '' TERM; read _ <&3; kill -TERM 0; sleep {_GRACE_SECONDS}; kill -KILL 0"
    _GUARD_SCRIPT = f'exec 3<&0; ({_END_GROUP_WITH_PIPE}) & eval "$1" </dev/null'

    class _Group:
        def __init__(self, line: str, log: IO[bytes]) -> None:
            command = ["/bin/sh", "-c", _GUARD_SCRIPT, "sh", line]
            self.shell = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

        def kill(self) -> None:
            self.shell.kill()
            os.killpg(self.shell.pid, signal.SIGKILL)


class ShellProcess:
    """Runs a line out of Ctrl+C's reach, with all its output in `log`."""

    def __init__(self, line: str, log: IO[bytes]) -> None:
        self._group = _Group(line, log)
        self.poll = self._group.shell.poll

    def stop(self) -> None:
        """End the shell and all that it started: first by asking, and then by force."""
        shell = self._group.shell
        descendants: list[psutil.Process] = []
        with suppress(psutil.Error):  # some servers put their runners in groups of their own
            descendants = psutil.Process(shell.pid).children(recursive=True)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.terminate()
        with suppress(subprocess.TimeoutExpired):
            shell.wait(_GRACE_SECONDS)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        with suppress(OSError), shell:
            self._group.kill()
