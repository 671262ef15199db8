"""The `tokenglass` command: its entry point, and errors turned into exit statuses."""

import io
import os
import sys

from tokenglass.configs.errors import EngineError, InputError


def _dispatch(arguments: list[str]) -> None:
    if arguments[0] == "chat":
        from tokenglass.cli import launch
        from tokenglass.configs import loader

        if (values := launch.plain_flags(arguments[1:])) is not None:
            return launch.start(loader.load(values))
    from tokenglass.cli.commands import build

    build(arguments[0])(arguments, prog_name="tokenglass")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version")):
        arguments.insert(0, "chat")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if arguments[0] in ("inspect", "run") and not {"--help", "-h", "--url"} & {*arguments}:
        from tokenglass.engine.process import start_early

        start_early()
    try:
        _dispatch(arguments)
    except (InputError, EngineError, OSError) as error:
        from tokenglass.configs.display import one_line

        print(f"tokenglass: {one_line(str(error))}", file=sys.stderr, flush=True)
        if isinstance(error, OSError):  # stdout itself may be what failed, and would fail again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(3 if isinstance(error, EngineError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
