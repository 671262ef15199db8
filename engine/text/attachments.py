"""A file's text as part of a message."""

from pathlib import PurePath

from tokenglass.engine.text.fences import code_block


def named_block(name: str, text: str) -> str:
    """The file's name, and then its text as a block of code in the language that the name's suffix gives."""
    language = PurePath(name).suffix.removeprefix(".")
    block = code_block(text.rstrip("\n"), language)
    return f"{name}:\n{block}\n"
