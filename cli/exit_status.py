"""The exit statuses of every command, other than 0."""

FAULT_FOUND = 1  # a check failed, a verdict is not healthy, or a benchmark regressed
BAD_INPUT = 2
ENGINE_FAILED = 3  # or the server, or Tokenglass itself
NEVER_CAME_UP = 125  # a --launch command; `git bisect run` skips a commit on this status
INTERRUPTED = 130
PIPE_CLOSED = 141


def after_signal(number: int) -> int:
    """The status that a shell gives a command which this signal ended."""
    return 128 + number
