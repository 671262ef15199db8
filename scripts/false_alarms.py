"""Scan healthy text and count the detectors' alarms: python scripts/false_alarms.py FOLDER_OR_FILE..."""

import argparse
import gettext
import gzip
import time
from collections import Counter
from pathlib import Path

from tokenglass.diagnostics.detectors import scan_text


def read(path: Path) -> str:
    """The text of a UTF-8 file, gzipped or not, or the messages of a gettext catalogue; empty for anything else."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if path.suffix == ".mo":
                return "\n".join(vars(gettext.GNUTranslations(file))["_catalog"].values())
            text = file.read().decode()
    except (OSError, EOFError, ValueError, LookupError):
        return ""
    return "" if "\0" in text else text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    paths = parser.parse_args().paths
    for path in paths:
        if not path.exists():
            parser.error(f"{path} does not exist")
    alarms: Counter[str] = Counter()
    files, megabytes, started = 0, 0.0, time.process_time()
    for file in sorted({file.resolve() for path in paths for file in (path, *path.rglob("*")) if file.is_file()}):
        text = read(file)
        files += bool(text)
        megabytes += len(text.encode()) / 1e6
        for finding in scan_text(text):
            alarms[finding.kind] += 1
            print(f"{file}:{finding.start}: {finding.kind}: {text[finding.start : finding.end][:160]!r}")
    if not files:
        parser.error("no UTF-8 text was found")
    print(f"{files} files, {megabytes:.1f} MB, {time.process_time() - started:.1f} s of CPU")
    print(f"{alarms.total()} alarms, {alarms.total() / megabytes:.2f} per MB", *(f"{k}={n}" for k, n in alarms.items()))
    return int(bool(alarms))


if __name__ == "__main__":
    raise SystemExit(main())
