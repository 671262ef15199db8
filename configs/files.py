"""Reading and writing the user's text files."""

import codecs
import io
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

from tokenglass.configs.errors import InputError

MIB = 1 << 20
# Opening these anew would read a redirected file from its start, and its text would then count twice.
_STDIN_NAMES = (Path("/dev/stdin"), Path("/dev/fd/0"))


def read_bytes(path: Path | None, limit: int) -> bytes:
    """The contents of a file, or of stdin for None."""
    try:
        with path.open("rb") if path and path not in _STDIN_NAMES else nullcontext(sys.stdin.buffer) as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path or 'stdin'!s:.300}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise InputError(f"{path or 'stdin'} is over the limit of {limit / MIB:g} MiB")
    return data


def read_text(path: Path | None, limit: int = 16 * MIB, newline: str | None = None) -> str:
    """The UTF-8 text of a file, or of stdin for None, without a byte-order mark. `newline` is as for `open`."""
    data = read_bytes(path, limit)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline=newline).read()
    except UnicodeDecodeError as error:
        cause = f"is not UTF-8 text (byte {error.start}); if it is text, save it as UTF-8"
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause = "is UTF-16, as PowerShell's > saves it, and not UTF-8; save it with `Out-File -Encoding utf8`"
        raise InputError(f"{path or 'stdin'} {cause}") from None


def write_text(path: Path, text: str, *, make_folder: bool = False) -> None:
    """`write_bytes` for UTF-8 text, with this platform's line ends."""
    write_bytes(path, text.replace("\n", os.linesep).encode(), make_folder=make_folder)


def write_bytes(path: Path, data: bytes | memoryview, *, make_folder: bool = False) -> None:
    """Write a file that the user asked for, whole or not at all."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
            return
        target = path.resolve()
        if make_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        replace_file(target, data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def replace_file(path: Path, *parts: bytes | bytearray | memoryview, private: bool = False) -> None:
    """Put a file in place once all of it is written, so that a full disk or a kill leaves the old one. Raises OSError.

    It keeps the old file's permissions. A `private` one can be read only by its owner.
    """
    draft = path.with_name(f".writing-{os.urandom(8).hex()}")
    try:
        draft.touch(mode=0o600 if private else 0o666, exist_ok=False)
        if path.exists():
            shutil.copymode(path, draft)
        with draft.open("wb") as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
