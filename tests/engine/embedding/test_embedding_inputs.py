import os

from hypothesis import given
from hypothesis import strategies as st

from support import posix_only
from tokenglass.engine.embedding.inputs import gather


def test_json_lines_as_people_save_them(tmp_path):
    file = tmp_path / "my 文書.JSONL"
    file.write_bytes(
        '\ufeff"one\u2028line"\r\n\r\n{"text": "県", "id": 4}\r\n{oops\r\n{"body": "x"}\r\n"last"'.encode()
    )
    inputs = list(gather([str(file)]))
    assert [each.text for each in inputs] == ["one\u2028line", "県", "", "", "last"]
    assert inputs[2].error == f"{file} line 4 is not valid JSON" and "line 5 is neither" in inputs[3].error


@posix_only("symbolic links and named pipes")
def test_folders_are_sorted_and_cannot_hang_or_loop(tmp_path):
    for name in ("b.txt", "a/deep.txt", ".git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "void").mkdir()
    inputs = list(gather([str(tmp_path), str(tmp_path / "void"), str(tmp_path / "absent")]))
    assert [each.text for each in inputs[:2]] == ["a/deep.txt", "b.txt"]
    for each, cause in zip(inputs[2:], ["regular file", "regular file", "no files", "No such file"], strict=True):
        assert cause in each.error and each.name in each.error


@given(st.binary(max_size=40) | st.text('{}[]":,text\n\\ud80 1e', max_size=40).map(str.encode))
def test_any_json_lines_file_gives_texts_or_errors(home, data):
    file = home / "fuzz.jsonl"
    file.write_bytes(data)
    inputs = list(gather([str(file)]))
    assert inputs and all(isinstance(each.text, str) for each in inputs)
