"""What several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOKENGLASS = str(Path(sys.executable).with_name("tokenglass"))


def posix_only(needed):
    """Marks a test that Windows cannot run, with what it lacks."""
    return pytest.mark.skipif(os.name == "nt", reason=f"it needs {needed}")


# The llama.cpp of `make windows` has no OpenMP, and its own threads spin for minutes when they outnumber the cores.
needs_openmp = posix_only("threads that sleep")


class Process(subprocess.Popen):
    """A process that is killed when the test fails, where Popen would wait for it."""

    def __exit__(self, failure, *rest):
        if failure:
            self.kill()
        super().__exit__(failure, *rest)


def cli(*arguments, stdin="", **options):
    """Run the installed command. The result has `.json` if --json was given and something was printed."""
    data = stdin if isinstance(stdin, bytes) else stdin.encode()
    command = [TOKENGLASS, *map(str, arguments)]
    result = subprocess.run(command, input=data, capture_output=True, timeout=300, **options)
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    result.json = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
    return result


def full_disk(size):
    """Returns a `preexec_fn` under which no file of the process can grow past this many bytes."""
    resource = pytest.importorskip("resource", reason="it needs a limit on the size of files")

    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
