"""The secrets in the shell command of a --launch, which must reach no trace, report or table."""

import re

MASK = "KEY"
# How the name of a flag, a variable or a JSON key ends. So api-key counts, and max-tokens and api-key-file do not.
_SECRET_WORD = "key|keys|token|secret|secrets|password|passwd|pass|passphrase|pwd|auth|credentials?|cookie|hft"
_SUFFIX = r"(?:[_-](?!file|path|dir|env|id|len|limit)[a-z0-9]{1,16})?"
_NAME = rf"[\w.-]{{0,60}}?(?:{_SECRET_WORD}){_SUFFIX}"
_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\;&|<>()])+"""  # of the shell's, with its quotes
_GAP = r"(?:[ \t]|\\\n)+"
_NEXT_FLAG = r"""['"]?-|\d?>"""
_IN_QUOTES = r"""[^'"\\\n]+"""
_HEADER = rf"(?:authorization|{_NAME}): *(?:bearer +|basic +)?"
_PLACES = [
    # A flag takes every word up to the next flag, as vLLM's --api-key does.
    rf"""(?<![\w-])-{_NAME}['"]?{_GAP}(?P<secret>(?!--){_WORD}(?:{_GAP}(?!{_NEXT_FLAG}){_WORD})*)""",
    rf"""(?<![\w-])(?:-u|--user){_GAP}['"]?[^\s:'"]+:(?P<secret>(?!\d+\b)[^\s'"]+)""",  # curl's, not docker's ids
    rf"""['"]{_HEADER}(?P<secret>{_IN_QUOTES})""",
    rf"(?<=[\s=]){_HEADER}(?P<secret>{_WORD})",
    r"\b(?:bearer|basic)\\? +(?P<secret>[\w.~+/=][\w.~+/=-]*)",
    r"""://(?P<secret>[^\s/'":]{1,200}(?::[^\s'"]{0,400})?|:[^\s'"]{0,400})@""",
    r"""(?<=[\s='"])[\w.-]{1,60}:(?P<secret>[^\s/'"]{1,200})@(?!sha256)""",  # the same, without a scheme
    rf"""[?&](?:{_NAME}|sig|[\w-]{{0,20}}signature|code)=(?P<secret>[^\s&'"]+)""",
    rf"(?<![\w?&.-]){_NAME}=(?!bool:)(?P<secret>{_WORD})",  # a variable, but not add_bos_token=bool:false
    rf"""\\?["']{_NAME}\\?["'] *: *\\?["'](?P<secret>{_IN_QUOTES})""",  # JSON
    r"(?<![\w/-])(?P<secret>(?:hf_|sk-|ghp_)[\w-]{16,})",  # keys that tell what they are, under any name
]


def _spans(command: str) -> list[tuple[int, int]]:
    """In order, and joined where they overlap."""
    found = (match.span("secret") for place in _PLACES for match in re.finditer(place, command, re.IGNORECASE))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def public(command: str) -> str:
    """The command with KEY in place of each secret."""
    for start, end in reversed(_spans(command)):
        command = command[:start] + MASK + command[end:]
    return command


def public_log(log: str, command: str) -> str:
    """What a server printed, without the secrets of the command that started it."""
    words = {word for start, end in _spans(command) for word in re.findall(r"""[^\s'",]+""", command[start:end])}
    for word in sorted(words, key=len, reverse=True):
        log = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", MASK, log)
    return log
