"""The text of a PDF."""

import io
import logging
from collections.abc import Callable
from pathlib import Path

from pypdf import PdfReader
from pypdf.errors import FileNotDecryptedError

from tokenglass.configs import MIB, InputError
from tokenglass.configs.files import read_bytes
from tokenglass.engine.text.message import PROMPT_LIMIT

_FILE_LIMIT = 64 * MIB
_MOST_PAGES = 2000
_MOST_PAGES_NAMED = 10

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # its warnings would be drawn over the chat


def read_pdf(path: Path, note: Callable[[str], object]) -> str:
    """The text of all pages, a blank line apart. `note` is told of pages that have none. Raises InputError."""
    data = read_bytes(path, _FILE_LIMIT)
    try:
        pages = _page_texts(path, PdfReader(io.BytesIO(data)))
    except InputError:
        raise
    except FileNotDecryptedError:
        raise InputError(f"{path} needs a password; save a copy without one") from None
    except Exception as error:  # pypdf meets a damaged file with errors of any type
        raise InputError(f"{path} is damaged, or is no PDF: {error}") from None

    if not any(pages):
        raise InputError(
            f"{path} has no text, so it is probably a scan. Run OCR on it, as with ocrmypdf, "
            "or show its pages as images to a model that sees"
        )
    without_text = [str(number) for number, text in enumerate(pages, start=1) if not text]
    if without_text:
        named = ", ".join(without_text[:_MOST_PAGES_NAMED])
        if len(without_text) > _MOST_PAGES_NAMED:
            named += f" and {len(without_text) - _MOST_PAGES_NAMED} more"
        note(f"These pages of {path.name} are blank or scanned, so the model gets nothing of them: {named}.")
    return "\n\n".join(text for text in pages if text)


def _page_texts(path: Path, reader: PdfReader) -> list[str]:
    if len(reader.pages) > _MOST_PAGES:
        raise InputError(f"{path} has {len(reader.pages):,} pages, over the limit of {_MOST_PAGES:,}")
    texts = []
    size = 0
    for page in reader.pages:
        data = page.extract_text().strip().encode(errors="replace")  # a broken font can give lone surrogates
        texts.append(data.decode())
        size += len(data)
        if size > PROMPT_LIMIT:
            raise InputError(f"the text of {path} is over the limit of {PROMPT_LIMIT // MIB} MiB")
    return texts
