import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import posix_only
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.traces import embedding as embedding_trace
from tokenglass.engine import InputError, Settings
from tokenglass.engine.embedding.results import Chunk, Document, Layout, Options, Pass, Report

LAYOUT = Layout("tiny\x1b", 32, 2, "mean", False, 256, 256, 64)
DOCUMENT = Document(chunks=[Chunk(0, 90, 28, 28, 0, 2.5), Chunk(90, 120, 9, 9, 0, None)], norm=0.75)
REPORT = Report(LAYOUT, Options(), [DOCUMENT, Document(error="b is empty")], [Pass(2, 41, 3.0)])


def write(listener=print, **values):
    return embedding_trace.write(Settings(**values), ["a\x1b[2J", "b"], REPORT, listener)


@posix_only("POSIX permissions")
def test_a_trace_is_private_and_describes_the_run():
    path = write()
    assert traces.stored() == [path] and path.stat().st_mode & 0o777 == 0o600 and traces.kind(path) == "embedding"
    text = embedding_trace.describe(path)
    assert "\x1b" not in text and "ends before" not in text
    for part in ("mean pooling", "0-90: tokens 28, weight 28, batch 0, norm 2.5", "not finite", "tokens 41", "empty"):
        assert part in text
    with pytest.raises(InputError, match="is an embedding trace"):
        traces.load(path)


def test_the_size_limit_ends_the_trace_with_a_notice():
    events = []
    path = write(events.append, trace_limit_mb=0.0014)
    assert "--trace-limit-mb" in events[0].text and "ends before" in embedding_trace.describe(path)


@given(st.integers(0, 1200), st.integers(0, 9), st.sampled_from([b"", b"null", b"\n", b"[]", b'"', b"1e999", b"\xff"]))
def test_a_damaged_trace_gives_text_or_one_error(at, length, patch):
    path = write()
    data = path.read_bytes()
    path.write_bytes(data[:at] + patch + data[at + length :])
    assert traces.kind(path) in ("embedding", "reply")
    try:
        assert embedding_trace.describe(path)
    except InputError as error:
        assert str(path) in str(error)
