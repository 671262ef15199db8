"""The `tokenglass` command: its entry point, and errors turned into exit statuses."""

import io
import os
import sys

_interrupts: list[int] = []


def _interrupt(number: int, _: object) -> None:
    """Noted, because an import that it lands in may turn it into any other error."""
    _interrupts.append(number)
    raise KeyboardInterrupt


def _dispatch(arguments: list[str]) -> None:
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version")):
        arguments.insert(0, "chat")
    # A closed descriptor is filled, or the next file that is opened would take its place.
    sys.stdin, closed = sys.stdin or os.fdopen(os.open(os.devnull, os.O_WRONLY)), sys.stdout is None
    sys.stdout, sys.stderr = (each or open(os.devnull, "w") for each in (sys.stdout, sys.stderr))  # noqa: SIM115
    if closed:
        raise OSError("stdout is closed")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if arguments[0] in ("inspect", "run") and not {"--help", "-h", "--url"} & {*arguments}:
        from tokenglass.engine.local.process import start_early

        start_early()
    from tokenglass.cli.commands import build

    build(arguments[0])(arguments, prog_name="tokenglass")


def main() -> None:
    sys.unraisablehook = lambda lost: os._exit(130) if _interrupts else sys.__unraisablehook__(lost)
    try:
        import signal  # even this takes long enough to be interrupted

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt)
        _dispatch(sys.argv[1:])
    except (KeyboardInterrupt, Exception) as error:
        if _interrupts or not isinstance(error, Exception):
            sys.exit(130)
        from tokenglass.configs.display import one_line
        from tokenglass.engine.errors import EngineError, InputError, InternalError, NeverCameUp

        shown = error if isinstance(error, InputError | EngineError | OSError) else InternalError.of(error)
        print(f"tokenglass: {one_line(str(shown))}", file=sys.stderr, flush=True)
        if isinstance(error, OSError):  # stdout itself may be what failed, and would fail again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(125 if isinstance(shown, NeverCameUp) else 3 if isinstance(shown, EngineError) else 2)
