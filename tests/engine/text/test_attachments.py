import os

import pytest
from PIL import Image

from support import pdf, posix_only
from tokenglass.engine import InputError
from tokenglass.engine.text import attachments
from tokenglass.engine.text.attachments import read_attachments


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        ".git/config": b"",
        ".gitignore": b"*.key\nbuild/\n",
        "build/out.txt": b"out",
        "src/.env": b"SECRET",
        "src/a.py": b"\xef\xbb\xbfa\r\n",
        "src/id.key": b"SECRET",
        "src/logo.bin": b"\x89PNG\xff",
        "src/deep/.gitignore": b"!public.key",
        "src/deep/b.py": b"b",
        "src/deep/public.key": b"public",
        "[odd].txt": b"odd",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(*sources):
    notes = []
    return dict(read_attachments(list(map(str, sources)), notes.append)), notes


def test_a_folder_gives_its_texts_without_what_is_hidden_or_ignored(project):
    files, notes = read(project / "src")
    assert files == {"a.py": "a\n", "deep/b.py": "b", "deep/public.key": "public"}
    assert len(notes) == 1 and "logo.bin is not UTF-8" in notes[0]
    assert read("build") == ({"out.txt": "out"}, []) and read("src/id.key")[0] == {"id.key": "SECRET"}


@posix_only("links and named pipes")
def test_a_folder_leads_nowhere_else_and_a_pipe_in_it_is_not_read(project):
    (project / "build/link.txt").symlink_to(project / "src/.env")
    os.mkfifo(project / "build/pipe")
    files, notes = read("build")
    assert files == {"out.txt": "out"} and "pipe is not a file" in notes[0]


def test_a_glob_gives_each_file_once_and_a_name_that_exists_is_no_glob(project):
    assert read("src/a.py", "**/*.py", "[odd].txt") == ({"a.py": "a\n", "b.py": "b", "[odd].txt": "odd"}, [])


@pytest.mark.parametrize(
    ("source", "message"),
    [("*.rs", "no file matches"), ("src/*.bin", "can be sent: .*not UTF-8"), ("src/logo.bin", "not UTF-8")],
)
def test_nothing_to_send_is_refused(project, source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_too_many_files_and_too_much_text_are_refused(project, monkeypatch):
    for name in "xy":
        (project / "build" / name).write_text("x" * 3_000_000)
    with pytest.raises(InputError, match="limit of 4 MiB"):
        read("build")
    monkeypatch.setattr(attachments, "MOST_FILES", 2)
    with pytest.raises(InputError, match="over 2 files"):
        read("src")


def test_a_pdf_gives_its_text_and_names_the_pages_that_have_none(tmp_path):
    assert read(pdf.write(tmp_path / "a.PDF", "One", "Two", password="")) == ({"a.PDF": "One\n\nTwo"}, [])
    files, notes = read(pdf.write(tmp_path / "b.pdf", "One", "", "Three"))
    assert files == {"b.pdf": "One\n\nThree"} and notes[0].endswith(": 2.")


def test_a_scanned_locked_or_damaged_pdf_says_so(tmp_path):
    Image.new("RGB", (64, 64), "white").save(tmp_path / "scan.pdf")
    locked = pdf.write(tmp_path / "locked.pdf", "One", password="word")
    (tmp_path / "cut.pdf").write_bytes(locked.read_bytes()[:200])
    for name, message in {"scan": "probably a scan", "locked": "needs a password", "cut": "damaged"}.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / f"{name}.pdf")


def test_files_of_one_name_are_told_apart_without_their_whole_path(project):
    (project / "src/deep/a.py").write_text("deep")
    assert list(read(f"{project}/src/**/*.py")[0]) == ["src/a.py", "deep/a.py", "b.py"]
