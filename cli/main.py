"""The `tokenglass` command: its entry point, and errors turned into exit statuses.

Nearly every import here is inside a function, so that Ctrl+C is already handled while the imports run.
"""

import io
import os
import sys

from tokenglass.cli import exit_status

_ROOT_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
_interrupted = False


def main() -> None:
    """Run the command line. No error leaves here as a traceback."""
    sys.unraisablehook = _on_unraisable
    try:
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _on_interrupt)
        _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(exit_status.INTERRUPTED)
    except Exception as error:
        sys.exit(exit_status.INTERRUPTED if _interrupted else _report(error))


def _on_interrupt(number: int, frame: object) -> None:
    """Remember a Ctrl+C, because an import that it lands in may turn it into any other error."""
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Exit on a Ctrl+C that landed where Python drops exceptions, such as in a finaliser."""
    if _interrupted:
        os._exit(exit_status.INTERRUPTED)
    sys.__unraisablehook__(unraisable)


def _dispatch(arguments: list[str]) -> None:
    """Run the command that the arguments name, or the chat if they name none."""
    _prepare_streams()
    if _needs_worker_at_once(arguments):
        from tokenglass.engine.local.process import start_early

        start_early()
    from tokenglass.cli.commands import build

    app = build(_command_name(_words_to_complete() or arguments))
    app(arguments, prog_name="tokenglass")


def _command_name(words: list[str]) -> str:
    if not words or (words[0].startswith("-") and words[0] not in _ROOT_FLAGS):
        return "chat"
    return words[0]


def _words_to_complete() -> list[str]:
    """The arguments that are being typed, if a shell asks how they could go on. Typer's scripts set these variables."""
    if "_TOKENGLASS_COMPLETE" not in os.environ:
        return []
    line = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")
    return line.split()[1:]


def _prepare_streams() -> None:
    """Make the output the same bytes on every system, and fill any closed standard descriptor.

    The next file that is opened would take that descriptor.
    """
    stdout_is_closed = sys.stdout is None
    sys.stdin = sys.stdin or os.fdopen(os.open(os.devnull, os.O_WRONLY))  # write-only, so that reading it fails
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if stdout_is_closed:
        raise OSError("stdout is closed")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    if sys.platform == "win32":
        import colorama

        colorama.just_fix_windows_console()  # the older console shows escape sequences as text unless it is asked


def _needs_worker_at_once(arguments: list[str]) -> bool:
    """Whether the worker should import llama.cpp while this process imports Typer."""
    is_quick_command = _command_name(arguments) in ("inspect", "run")
    return is_quick_command and {"--help", "--help-all", "-h", "--url"}.isdisjoint(arguments)


def _report(error: Exception) -> int:
    """Print an error as one line, and return the exit status for it."""
    from tokenglass.configs.display import one_line
    from tokenglass.configs.errors import EngineError, InputError
    from tokenglass.engine.errors import InternalError, NeverCameUp

    if not isinstance(error, InputError | EngineError | OSError):
        error = InternalError.of(error)
    print(f"tokenglass: {one_line(_message(error))}", file=sys.stderr, flush=True)
    if isinstance(error, OSError):  # stdout itself may be what failed, and would fail again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, NeverCameUp):
        return exit_status.NEVER_CAME_UP
    if isinstance(error, EngineError):
        return exit_status.ENGINE_FAILED
    return exit_status.BAD_INPUT


def _message(error: Exception) -> str:
    """A runtime's own words for a failed start come with what they mean."""
    from tokenglass.engine.errors import LoadRefused, NeverCameUp

    if not isinstance(error, LoadRefused | NeverCameUp):
        return str(error)
    from tokenglass.diagnostics.why.start import brief

    return brief.of_refusal(error) if isinstance(error, LoadRefused) else brief.of_launch(error)
