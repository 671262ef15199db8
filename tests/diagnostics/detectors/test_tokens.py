"""Findings that rest on a reply's tokens, and not on its text alone."""

import math
import random

import pytest

from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Message, Request, Settings
from tokenglass.engine.events import Done, Prompt, Token


def recorded(texts, chance=0.9, asked="Go on.", ending="length", invalid=False):
    reply = Recording(request=Request([Message("user", asked)], Settings()))
    tokens = [Token(1, text, text.encode().hex(), text, 1, invalid=invalid, logprob=math.log(chance)) for text in texts]
    for event in (Prompt(1, 1), *tokens, Done(ending, 2)):
        reply.add(event)
    return reply.findings


def drawn(*pieces):
    return ["So", " then", *random.Random(0).choices(pieces, k=34)]


def test_a_few_words_that_a_sure_model_goes_round_in_are_a_loop():
    words = drawn(" well", " wait", " right", " okay", " hmm")
    assert [finding.kind for finding in recorded(words)] == ["repetition"]
    assert not recorded(words, chance=0.3) and not recorded(words, ending="stop")


@pytest.mark.parametrize("pieces", [("A", "C", "G", "T"), (" 0", " 1", ","), (" |", " yes", " no", "\n")])
def test_dna_numbers_and_tables_are_none(pieces):
    assert not recorded(drawn(*pieces))


def test_the_cause_of_a_replacement_mark_follows_its_bytes():
    text = ["caf", "\ufffd", " au", " lait"]
    (copied,) = recorded(text, asked="caf\ufffd")
    (broken,) = recorded(text, invalid=True)
    assert "its prompt has one to copy" in copied.cause and "not valid UTF-8" in broken.cause
