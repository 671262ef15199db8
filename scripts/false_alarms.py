"""Scans healthy text and counts the detectors' alarms: python scripts/false_alarms.py FOLDER_OR_FILE..."""

import argparse
import gettext
import gzip
import time
from collections import Counter
from pathlib import Path

from tokenglass.diagnostics.detectors import scan_text

EXCERPT_LENGTH = 160


def read_text(path):
    """The text of a UTF-8 file, gzipped or not, or the messages of a gettext catalogue; empty for anything else."""
    open_file = gzip.open if path.suffix == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            if path.suffix == ".mo":
                return "\n".join(gettext.GNUTranslations(file)._catalog.values())
            text = file.read().decode()
    except (OSError, EOFError, ValueError, LookupError):
        return ""
    is_binary = "\0" in text
    return "" if is_binary else text


def find_files(paths):
    """Lists every file at or under these paths once, however many links lead to it."""
    files = set()
    for path in paths:
        for candidate in (path, *path.rglob("*")):
            if candidate.is_file():
                files.add(candidate.resolve())
    return sorted(files)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    paths = parser.parse_args().paths
    for path in paths:
        if not path.exists():
            parser.error(f"{path} does not exist")

    alarms = Counter()
    file_count = 0
    megabytes = 0.0
    start = time.process_time()
    for file in find_files(paths):
        text = read_text(file)
        if not text:
            continue
        file_count += 1
        megabytes += len(text.encode()) / 1e6
        for finding in scan_text(text):
            alarms[finding.kind] += 1
            excerpt = text[finding.start : finding.end][:EXCERPT_LENGTH]
            print(f"{file}:{finding.start}: {finding.kind}: {excerpt!r}")
    if not file_count:
        parser.error("no UTF-8 text was found")

    print(f"{file_count} files, {megabytes:.1f} MB, {time.process_time() - start:.1f} s of CPU")
    counts_by_kind = [f"{kind}={count}" for kind, count in alarms.items()]
    print(f"{alarms.total()} alarms, {alarms.total() / megabytes:.2f} per MB", *counts_by_kind)
    return 1 if alarms else 0


if __name__ == "__main__":
    raise SystemExit(main())
