"""Reading the text files that users hand over."""

import io
import sys
from pathlib import Path

from tokenglass.configs.errors import InputError

MIB = 1 << 20


def read_text(path: Path | None, limit: int = 16 * MIB) -> str:
    """The UTF-8 text of a file, or of stdin for None, without a byte-order mark and with newlines as \\n."""
    name = path or "stdin"
    try:
        if path is None:
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with path.open("rb") as file:
                data = file.read(limit + 1)
        if len(data) > limit:
            raise InputError(f"{name} is over the limit of {limit / MIB:g} MiB")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
