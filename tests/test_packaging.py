import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_folder_of_source_goes_into_the_wheel():
    """An editable install finds a package that is not listed, so no other test would miss it."""
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    files = [file for folder in setuptools["package-dir"].values() for file in (ROOT / folder).rglob("*.py")]
    packages = {".".join(("tokenglass", *file.parent.relative_to(ROOT).parts)) for file in files}
    assert packages == set(setuptools["packages"])
