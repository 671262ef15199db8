"""The two errors that reach a user. Their text is the whole message: one line that names the cause."""


class InputError(Exception):
    """Bad input or usage. Commands exit with status 2."""


class EngineError(Exception):
    """The engine or a server failed. Commands exit with status 3."""
