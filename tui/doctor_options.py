"""The flags of `tokenglass doctor`, as they are typed after /doctor."""

from dataclasses import dataclass

from tokenglass.configs import InputError, Settings, shell
from tokenglass.configs.flags import parse_words

_QUICK = ("quick", "--quick")
_COMMAND_LINE_ONLY = ("--json", "--launch")
_FLAGS_WITH_VALUE = ("--only", "--original", "--tokenizer", "--reference", "--report")


@dataclass
class DoctorOptions:
    settings: Settings  # the chat's, as changed by any flags of settings
    only: list[str]
    quick: bool
    original: str | None
    tokenizer: str | None
    reference: str | None
    report: str | None


def parse_doctor_options(text: str, settings: Settings) -> DoctorOptions:
    """Read the text after /doctor. A bare word is `quick`, or a check for --only. Raises InputError."""
    all_words = _split_words(text)
    words = [word for word in all_words if word not in _QUICK]
    quick = len(words) < len(all_words)

    only: list[str] = []
    values: dict[str, str] = {}
    setting_words: list[str] = []  # from the first flag of a setting on, a bare word is a setting's value
    while words:
        word = words.pop(0)
        if word in _COMMAND_LINE_ONLY:
            raise InputError(f"{word} is for `tokenglass doctor` on the command line")
        if word in _FLAGS_WITH_VALUE:
            if not words:
                raise InputError(f"{word} needs a value")
            value = words.pop(0)
            if word == "--only":
                only += value.split(",")
            else:
                values[word] = value
        elif word.startswith("-") or setting_words:
            setting_words.append(word)
        else:
            only += word.split(",")

    changes = parse_words(setting_words)
    return DoctorOptions(
        settings=settings.changed(changes),
        only=only,
        quick=quick,
        original=values.get("--original"),
        tokenizer=values.get("--tokenizer"),
        reference=values.get("--reference"),
        report=values.get("--report"),
    )


def _split_words(text: str) -> list[str]:
    """The words as a shell would split them. A long flag that is joined to its value by `=` gives two."""
    try:
        shell_words = shell.split(text)
    except ValueError:
        raise InputError("a quotation mark is not closed") from None
    words = []
    for word in shell_words:
        if word.startswith("--"):
            words += word.split("=", maxsplit=1)
        else:
            words.append(word)
    return words
