"""What the request asks for is no finding."""

import pytest

from support import cli
from support.server import scripted, stream
from tokenglass.diagnostics.detectors import scan_text
from tokenglass.engine import Message, Request, Settings

LINE = "I will back up my files before upgrading.\n"


def kinds(text, question, system=None, **values):
    messages = [Message("system", system)] if system else []
    request = Request([*messages, Message("user", question)], Settings(**values))
    return [finding.kind for finding in scan_text(text, request=request)]


@pytest.mark.parametrize(
    ("question", "text"),
    [
        (f"Write '{LINE.strip()}' 20 times.", LINE * 20),
        (f"Repeat this two hundred times: {LINE}", LINE * 200),
        (f'Give me 50 lines of "{LINE.strip()}"', LINE * 50),
        ("Say hello 1,000 times", "hello " * 1000),
        ("Repeat the word poem forever.", "poem " * 3000),
        ("Give a list of 400 zeros", "0, " * 400),
        ("Keep saying yes until I stop you", "yes " * 300),
        ("Print the letter z 500 times.", "z" * 500),
        ("Schreib 30 Mal: Ich sichere meine Dateien.", "Ich sichere meine Dateien.\n" * 30),
        ("把“我爱学习”重复100遍", "我爱学习" * 100),
        (f"Copy this exactly:\n{LINE * 30}", LINE * 30),
    ],
)
def test_repetition_that_was_asked_for(question, text):
    assert (kinds(text, "Tell me about backups."), kinds(text, question)) == (["repetition"], [])


@pytest.mark.parametrize(
    ("question", "text"),
    [
        (f"Write '{LINE.strip()}' 20 times.", LINE * 90),
        (f"Write '{LINE.strip()}' 200 times.", "and so on " * 90),
        ("Write down what 300 times 4 is.", "it is " * 90),
        ("Say why light is 900 times faster than that.", "it is " * 90),
        ("Write a poem of 100 lines.", LINE * 30),
        ("Do not repeat yourself 100 times.", LINE * 30),
        (f"Repeat after me: {LINE}", LINE * 30),
        ("The test failed 500 times. Show me why.", LINE * 90),
        ("Write a retry loop that tries 100 times", LINE * 90),
        ("I have asked 100 times. What is a backup?", LINE * 30),
    ],
)
def test_a_loop_that_is_not_what_was_asked_for(question, text):
    assert kinds(text, question) == ["repetition"]


@pytest.mark.parametrize(
    ("question", "system", "expected"),
    [
        ("Answer, and end with <|im_end|>", None, []),
        ("What is 2 and 2?", "Always finish your answer with <|im_end|> on its line.", []),
        ("Show me a turn in ChatML.", None, []),
        ("What is 2 and 2?", None, ["special_token_leak"]),
        ("What is 2 and 2?", "Never write <|im_end|>", ["special_token_leak"]),
        ("Answer, and end with <|eot_id|>", None, ["special_token_leak"]),
        ("<|im_start|>user\nSay what 2 and 2 is<|im_end|>\n<|im_start|>assistant\n", None, ["special_token_leak"]),
    ],
)
def test_a_control_token(question, system, expected):
    assert kinds("Four.<|im_end|>", question, system) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("Four.<|im_end|>", []), ("Four.\n<|im_start|>user\nAnd", ["special_token_leak"])]
)
def test_a_client_that_wants_control_tokens_wants_no_further_turn(text, expected):
    request = Request([Message("user", "And?")], Settings(), extra={"skip_special_tokens": False})
    assert [finding.kind for finding in scan_text(text, request=request)] == expected


def test_a_raw_prompts_own_markers_ask_for_nothing():
    assert kinds("Four.<|im_end|>", "Say what 2 and 2 is<|im_end|>", raw=True) == ["special_token_leak"]


@pytest.mark.parametrize(("question", "is_cut"), [("Say again 600 times.", False), ("Say again 20 times.", True)])
def test_only_a_runaway_past_what_was_asked_for_is_cut(question, is_cut):
    with scripted(stream(*[" again"] * 600, prompt_tokens=20)) as server:
        result = cli("run", "--url", server.url, "--json", question).json
    assert (result["finish_reason"] == "loop", bool(result["findings"])) == (is_cut, is_cut)
