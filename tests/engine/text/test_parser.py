from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenglass.engine import Message
from tokenglass.engine.markers import MARKERS
from tokenglass.engine.text.parser import Reasoning, Text, opener, parse, spell, split

PIECES = st.lists(st.sampled_from([*(marker for pair in MARKERS for marker in pair), " ", "\n", "a", "<", "埼"]))


@pytest.mark.parametrize(
    ("text", "opened", "parts"),
    [
        ("<think>\na\n</think>\n\nb", False, ("a", "b", False)),
        ("<think>a", False, ("a", "", True)),
        ("a</think>b", True, ("a", "b", False)),
        ("a", True, ("a", "", True)),
        ("Use <think> and </think> tags", False, ("", "Use <think> and </think> tags", False)),
    ],
)
def test_reasoning_is_split_from_the_answer(text, opened, parts):
    assert split(text, opened) == parts
    assert opener("assistant\n<think>\n") == "<think>"


@pytest.mark.parametrize("markers", MARKERS)
def test_each_format_gives_its_two_parts(markers):
    assert parse("{}a{}b".format(*markers)) == (Reasoning("a", markers), Text("b"))


@given(PIECES.map("".join), st.integers(1, 9))
def test_a_stream_cut_anywhere_gives_the_parts_of_the_whole_and_loses_nothing(text, step):
    streamed = reduce(lambda parts, at: parse(text[at : at + step], parts), range(0, len(text), step), ())
    assert (streamed, spell(streamed)) == (parse(text), text)
    assert Message("assistant", streamed) == Message("assistant", text)


def test_only_a_reply_is_searched_for_reasoning():
    assert Message("user", "<think>a</think>b").parts == (Text("<think>a</think>b"),)
