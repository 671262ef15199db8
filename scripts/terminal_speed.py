"""Measures the chat on a terminal: its decoding, and its start."""

import compileall
import os
import pty
import shlex
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

from bare_loop import BareLoop
from pairs import TOKENGLASS, interleaved, report
from story import STORY, STORY_FLAGS, latest_recording, report_against_bare_loop

from tokenglass.diagnostics import traces

ROOT = Path(__file__).parents[1]
COLUMNS = 160
ROWS = 48
TRACE_TAIL_BYTES = 4000  # where a finished trace has its last event
EMPTY_TYPER_APP = """\
import typer
app = typer.Typer()
app.command()(lambda: None)
app()"""
EMPTY_TEXTUAL_APP = """\
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self):
        yield Static('Ready')
Empty().run()"""


@contextmanager
def tmux_session(command):
    """Runs a command in a tmux server of its own, and yields a function that types a line into it.

    A client is attached, so that tmux draws too.
    """
    tmux = ["tmux", "-L", f"speed{os.getpid()}"]
    subprocess.run([*tmux, "new", "-d", "-x", str(COLUMNS), "-y", str(ROWS), shlex.join(command)], check=True)
    client_rows = ROWS + 1  # tmux's status line takes one
    attach = ["sh", "-c", f"stty cols {COLUMNS} rows {client_rows}; {shlex.join([*tmux, 'attach'])}"]
    client = subprocess.Popen(
        [sys.executable, "-c", f"import pty; pty.spawn({attach!r})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm-256color"},
    )

    def type_line(line):
        subprocess.run([*tmux, "send-keys", "-l", line, ";", "send-keys", "Enter"], check=True)
        time.sleep(0.5)

    try:
        yield type_line
    finally:
        subprocess.run([*tmux, "kill-server"])
        client.kill()


def newest_trace():
    stored = traces.stored()
    return stored[0] if stored else None


def is_finished(trace):
    return b'"type":"done"' in trace.read_bytes()[-TRACE_TAIL_BYTES:]


def ask_for_story(type_line):
    """Asks the TUI for the story in a new chat, and returns the recording once its trace is whole."""
    previous_trace = newest_trace()
    type_line("/clear")
    type_line(STORY)
    while newest_trace() == previous_trace or not is_finished(newest_trace()):
        time.sleep(1)
    return latest_recording()


def tui(options):
    """Measures decoding in the whole app, in tmux, against the bare loop."""
    bare = BareLoop(options.model)
    with tmux_session([TOKENGLASS, "-m", options.model, "--seed", "1", *STORY_FLAGS]) as type_line:
        time.sleep(8)  # the app starts and loads the model meanwhile
        reply = ask_for_story(type_line)

        def rate():
            return ask_for_story(type_line).tokens_per_second

        report_against_bare_loop("Decode in the full TUI", rate, bare, reply, options.pairs)


def seconds_until(command, text):
    """Starts a command on a terminal, and returns the seconds until it has printed `text`."""
    parent, child = pty.openpty()
    termios.tcsetwinsize(child, (ROWS, COLUMNS))
    environment = os.environ | {"TERM": "xterm"}
    output = b""
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=child, stdout=child, stderr=child, env=environment) as process:
        os.close(child)
        while text not in output:
            output += os.read(parent, 65536)
        elapsed = time.perf_counter() - start
        process.kill()
    os.close(parent)
    time.sleep(0.3)  # its worker must be gone before the other side starts
    return elapsed


def startup(options):
    """Measures the time to the help and to the first frame, against apps that do nothing."""
    # pip compiles a package as it installs it, and did so for the other side.
    for package in ("cli", "tui", "diagnostics", "engine", "configs"):
        compileall.compile_dir(ROOT / package, quiet=1)

    def our_help(_):
        return seconds_until([TOKENGLASS, "--help"], b"rpc-serve")

    def typer_help(_):
        return seconds_until([sys.executable, "-c", EMPTY_TYPER_APP, "--help"], b"exit")

    def our_frame(_):
        return seconds_until([TOKENGLASS], b"KV")

    def our_frame_with_model(_):
        return seconds_until([TOKENGLASS, "-m", options.model], b"KV")

    def textual_frame(_):
        return seconds_until([sys.executable, "-c", EMPTY_TEXTUAL_APP], b"Ready")

    report("`--help` against an empty Typer app", interleaved(options.pairs, our_help, typer_help), "s")
    report("First frame against an empty Textual app", interleaved(options.pairs, our_frame, textual_frame), "s")
    report("The same with `-m FILE`", interleaved(options.pairs, our_frame_with_model, textual_frame), "s")
