import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenglass.tui import code
from tokenglass.tui.lines import width_of
from tokenglass.tui.markdown import MarkdownRenderer
from tokenglass.tui.theme import SCHEMES

PIECES = ["word ", "埼玉県", "\n", "\n\n", "\n- ", "\n1. ", "\n  - ", "\n> ", "\n# ", "**", "`", "\n```\n", "\n---\n"]
PIECES += [
    "\n| a | b |\n|---|---|\n",
    "| 1 | 2 |\n",
    "[x](y)",
    "![i](u)",
    "<T>",
    "&#x202e;",
    "\x1b",
    "\t",
    "\r\n",
    "\r",
]


def plain(rows):
    return ["".join(segment.text for segment in row).rstrip() for row in rows]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join), st.integers(1, 5))
def test_a_stream_ends_as_the_whole_text_would_look(text, step):
    streamed = MarkdownRenderer(40, SCHEMES["dark"])
    for end in range(0, len(text), step):
        streamed.render(text[:end], growing=True)
    rows = streamed.render(text)
    assert plain(rows) == plain(MarkdownRenderer(40, SCHEMES["dark"]).render(text))
    assert all(width_of(row) <= 40 for row in rows)
    assert not set("".join(plain(rows))) & set("\x1b\r\n\t\u202e")


def test_nothing_that_the_model_wrote_vanishes():
    text = "<div>List<T></div>\n\n[1]: https://example.org\n\n[site](https://example.com) $2 * 3"
    shown = "\n".join(plain(MarkdownRenderer(60, SCHEMES["dark"]).render(text)))
    assert shown == "<div>List<T></div>\n\n[1]: https://example.org\n\nsite (https://example.com) $2 * 3"


@pytest.mark.parametrize("start", ["```python\n", "1. Steps:\n   ```python\n   x\n   ```\n   ```python\n"])
def test_a_long_block_of_code_costs_a_frame_only_its_new_lines(start, monkeypatch):
    text = start + "".join(f"   value_{number} = {number}\n" for number in range(2500))
    renderer = MarkdownRenderer(60, SCHEMES["dark"])
    renderer.render(text, growing=True)
    highlighted = []
    highlight = code._highlight
    monkeypatch.setattr(code, "_highlight", lambda piece, *rest: highlighted.append(piece) or highlight(piece, *rest))
    rows = renderer.render(f"{text}   last = 0\n   more", growing=True)
    assert len("".join(highlighted)) < 100 and "more" in plain(rows)[-2] and len(rows) > 2500
