"""Pressing Ctrl+C for a process, as its user would."""

import signal
import subprocess
import sys

# On Windows the key goes to a whole console, so the process needs its own, which a helper then joins.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {}
_PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    """The process must have been started with OWN_CONSOLE."""
    if sys.platform == "win32":
        subprocess.run([sys._base_executable, "-c", _PRESS, str(process.pid)], check=True, capture_output=True)
    else:
        process.send_signal(signal.SIGINT)
