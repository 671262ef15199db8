"""Reading files within a size limit, and writing them whole or not at all."""

import codecs
import io
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenglass.configs.errors import InputError

MIB = 1 << 20
# Opening these anew would read a redirected file from its start, and its text would then count twice.
_STDIN_NAMES = (Path("/dev/stdin"), Path("/dev/fd/0"))
_PRIVATE_MODE = 0o600
_USUAL_MODE = 0o666  # before the umask


def read_bytes(path: Path | None, limit: int) -> bytes:
    """The contents of a file, or of stdin for None. More than `limit` bytes are refused."""
    name = str(path or "stdin")
    try:
        data = _read_up_to(path, limit + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read {name:.300}: {reason}") from None
    if len(data) > limit:
        raise InputError(f"{name} is over the limit of {limit / MIB:g} MiB")
    return data


def _read_up_to(path: Path | None, size: int) -> bytes:
    if not path or path in _STDIN_NAMES:
        return sys.stdin.buffer.read(size)
    with path.open("rb") as file:
        return file.read(size)


def read_text(path: Path | None, limit: int = 16 * MIB, newline: str | None = None) -> str:
    """The UTF-8 text of a file, or of stdin for None, without a byte-order mark. `newline` is as for `open`."""
    return decode_text(read_bytes(path, limit), str(path or "stdin"), newline)


def decode_text(data: bytes, name: str, newline: str | None = None) -> str:
    """The same for bytes that are already read. `name` names them in the error."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline=newline).read()
    except UnicodeDecodeError as error:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause = "is UTF-16, as PowerShell's > saves it, and not UTF-8; save it with `Out-File -Encoding utf8`"
        elif name == "stdin" and sys.platform == "win32":
            cause = f"is not UTF-8 text (byte {error.start}); `chcp 65001` makes cmd send that"
        else:
            cause = f"is not UTF-8 text (byte {error.start}); if it is text, save it as UTF-8"
        raise InputError(f"{name} {cause}") from None


def write_text(path: Path, text: str, *, make_folder: bool = False) -> None:
    """`write_bytes` for UTF-8 text, with this platform's line ends."""
    data = text.replace("\n", os.linesep).encode()
    write_bytes(path, data, make_folder=make_folder)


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
        raise InputError(f"cannot write {path}: {_why_not_written(path, error)}") from None


def _why_not_written(path: Path, error: OSError) -> str | None:
    """Windows replaces no file that is open, and calls that a lack of permission."""
    if sys.platform == "win32" and isinstance(error, PermissionError) and os.access(path, os.W_OK):
        return "it is open in another program, or its folder is protected"
    return error.strerror


def replace_file(path: Path, *parts: bytes | bytearray | memoryview, private: bool = False) -> None:
    """Write these bytes to a file, whole or not at all. Raises OSError.

    It keeps the old file's permissions. A new one that is `private` can be read only by its owner.
    """
    temporary = path.with_name(f".writing-{os.urandom(8).hex()}")
    with atomic_write(path, temporary):
        temporary.touch(mode=_PRIVATE_MODE if private else _USUAL_MODE, exist_ok=False)
        if path.exists():
            shutil.copymode(path, temporary)
        with temporary.open("wb") as file:
            file.writelines(parts)


@contextmanager
def atomic_write(path: Path, temporary: Path) -> Iterator[None]:
    """Move `temporary` to `path` once the block has written it, so that a full disk or a kill leaves the old file.

    If the block fails, `temporary` is deleted. Both must be on one file system. Raises OSError.
    """
    try:
        yield
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
