"""Reading and writing the user's text files."""

import codecs
import io
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from tokenglass.configs.errors import InputError

MIB = 1 << 20


def read_bytes(path: Path | None, limit: int) -> bytes:
    """The contents of a file, or of stdin for None."""
    try:
        with path.open("rb") if path else nullcontext(sys.stdin.buffer) as file:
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
    """Replace a file whole, so that a full disk or a kill leaves the old contents."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
        if make_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as folder:
            draft = Path(folder, "draft")
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
