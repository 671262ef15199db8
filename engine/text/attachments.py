"""Files as part of a message: text files and PDFs, named one by one, by a glob or by their folder."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenglass.configs import MIB, InputError, read_text
from tokenglass.engine.text.fences import code_block
from tokenglass.engine.text.images import SUFFIXES as IMAGE_SUFFIXES
from tokenglass.engine.text.message import PROMPT_LIMIT

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Note = Callable[[str], object]
IgnoreRules = list[tuple[Path, "GitIgnoreSpec"]]  # each .gitignore's folder and rules, outermost first

MOST_FILES = 1000
_MOST_NAMED_IN_A_NOTE = 5


class Attachment(NamedTuple):
    name: str
    text: str

    def as_block(self) -> "Attachment":
        """The same file with its name and a fence in its text, to tell it from what stands around it."""
        language = "" if _is_pdf(self.name) else PurePath(self.name).suffix.removeprefix(".")
        block = code_block(self.text.rstrip("\n"), language)
        return Attachment(self.name, f"{self.name}:\n{block}\n")


def read_attachments(sources: Sequence[str], note: Note) -> list[Attachment]:
    """The files that these paths, folders and globs name, each once. Raises InputError.

    A file that is named must be readable. One that a folder or a glob brings along is left out if it is not, and `note`
    is told.
    """
    files: dict[str, tuple[Path, Attachment]] = {}  # by absolute path
    size = 0
    for source in map(os.path.expanduser, sources):
        for path, text in _read_source(source, note):
            if os.path.abspath(path) not in files:
                files[os.path.abspath(path)] = (path, Attachment(_short_name(path, source), text))
                size += len(text.encode())
            if size > PROMPT_LIMIT:
                raise InputError(f"with {path}, the files are over a message's limit of {PROMPT_LIMIT // MIB} MiB")
    name_counts = Counter(attachment.name for _, attachment in files.values())
    shared = [path for path, attachment in files.values() if name_counts[attachment.name] > 1]
    longer_names = _distinct_names(shared)
    return [Attachment(_as_text(longer_names.get(path, name)), text) for path, (name, text) in files.values()]


def places_in(content: str, attachments: Iterable[Attachment]) -> list[dict[str, Any]]:
    """Where a message's content holds these files, as it is stored with the message. Any other file is left out."""
    places = []
    for name, text in dict.fromkeys(attachments):
        text = text.rstrip("\n")
        start = content.find(text)
        if text and start >= 0:
            places.append({"name": name, "start": start, "end": start + len(text)})
    return sorted(places, key=lambda place: place["start"])


def _short_name(path: Path, source: str) -> str:
    """A file's name, and its place in the folder that it came with. The model need not know where that lies."""
    return path.relative_to(source).as_posix() if os.path.isdir(source) else path.name


def _distinct_names(paths: list[Path]) -> dict[Path, str]:
    """Names with as few of their folders as tell these files apart."""
    depth = 1
    while True:
        depth += 1
        names = {path: Path(*Path(os.path.abspath(path)).parts[-depth:]).as_posix() for path in paths}
        if len(set(names.values())) == len(names):
            return names


def _as_text(name: str) -> str:
    """A file's name may hold any bytes."""
    return name.encode(errors="replace").decode()


def _read_source(source: str, note: Note) -> Iterator[tuple[Path, str]]:
    if os.path.isdir(source):
        folder = Path(source)
        yield from _read_readable(source, _files_under(folder, _rules_above(folder)), note)
    elif os.path.lexists(source) or not glob.has_magic(source):
        yield Path(source), _read_file(Path(source), note)
    else:
        matches = (Path(match) for match in glob.iglob(source, recursive=True) if not os.path.isdir(match))
        yield from _read_readable(source, matches, note)


def _read_readable(source: str, paths: Iterator[Path], note: Note) -> Iterator[tuple[Path, str]]:
    """Those of a folder's or a glob's files that hold text."""
    listed = []
    for path in paths:
        listed.append(path)
        if len(listed) > MOST_FILES:
            raise InputError(f"{source} has over {MOST_FILES:,} files; name fewer, as with a glob such as 'src/*.py'")
    if not listed:
        raise InputError(f"there is no file in {source}" if os.path.isdir(source) else f"no file matches {source}")

    problems = []
    for path in sorted(listed):
        try:
            if not path.is_file():  # reading a pipe would never end
                raise InputError(f"{path} is not a file")
            yield path, _read_file(path, note)
        except InputError as error:
            problems.append(str(error))
    reasons = "; ".join(problems[:_MOST_NAMED_IN_A_NOTE])
    if len(problems) > _MOST_NAMED_IN_A_NOTE:
        reasons += f"; and {len(problems) - _MOST_NAMED_IN_A_NOTE} more"
    if len(problems) == len(listed):
        raise InputError(f"no file of {source} can be sent: {reasons}")
    if problems:
        note(f"Left out: {reasons}.")


def _read_file(path: Path, note: Note) -> str:
    if _is_pdf(path.name):
        from tokenglass.engine.text.pdf import read_pdf

        return read_pdf(path, note)
    if path.name.lower().endswith(IMAGE_SUFFIXES):
        raise InputError(f"{path} is an image, which /image or --image shows to a model")
    return read_text(path, PROMPT_LIMIT)


def _is_pdf(name: str) -> bool:
    return name.lower().endswith(".pdf")


def _files_under(folder: Path, outer_rules: IgnoreRules) -> Iterator[Path]:
    """A folder's files at any depth. What is hidden, linked or ignored by git is left out, since it may be a secret."""
    rules = outer_rules + _rules_in(folder)
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    for path in paths:
        if path.name.startswith(".") or path.is_symlink() or _is_ignored(path, rules):
            continue
        if path.is_dir():
            yield from _files_under(path, rules)
        else:
            yield path


def _rules_above(folder: Path) -> IgnoreRules:
    """The rules of the folders between a repository's root and this one. There are none outside a repository."""
    rules: IgnoreRules = []
    inner = folder.resolve()
    while not (inner / ".git").exists():
        if inner == inner.parent:
            return []
        inner = inner.parent
        rules = _rules_in(inner) + rules
    return [] if _is_ignored(folder, rules) else rules  # naming an ignored folder asks for what it holds


def _rules_in(folder: Path) -> IgnoreRules:
    from pathspec import GitIgnoreSpec

    file = folder / ".gitignore"
    if not file.is_file():
        return []
    try:
        return [(folder.resolve(), GitIgnoreSpec.from_lines(read_text(file).splitlines()))]
    except ValueError as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _is_ignored(path: Path, rules: IgnoreRules) -> bool:
    """As in git, the innermost file that has a rule for the path decides."""
    for folder, spec in reversed(rules):
        name = path.resolve().relative_to(folder).as_posix()
        ignored = spec.check_file(f"{name}/" if path.is_dir() else name).include
        if ignored is not None:
            return ignored
    return False
