"""A file's text as part of a message."""

from pathlib import PurePath


def named_block(name: str, text: str) -> str:
    """The file's name, then its text in a code fence that nothing in the text can close."""
    fence = "```"
    while fence in text:
        fence *= 2
    body = text.rstrip("\n")
    return f"{name}:\n{fence}{PurePath(name).suffix[1:]}\n{body}\n{fence}\n"
