import subprocess
import sys

import pytest

from tokenglass.diagnostics.detectors import Scanner, recover_markers, scan_text
from tokenglass.diagnostics.detectors.scanner import MAX_PER_KIND

INTRO = "The lighthouse keeper kept a careful record of every ship that passed. "


def filler(seed):
    return " ".join(f"Ship {seed * 100 + n} passed at dawn." for n in range(20))


def test_a_loop_is_raised_live_once_and_then_grows():
    scanner = Scanner()
    raised = scanner.feed(INTRO.strip())
    for _ in range(100):
        raised += scanner.feed(" again")
    [finding] = raised
    assert finding.start == len(INTRO) - 1
    assert not scanner.runaway
    assert scanner.feed(" again" * 200) == []
    assert scanner.runaway
    assert scanner.finish() == scanner.finish() == []
    assert finding.end == len(INTRO) - 1 + 300 * len(" again")


@pytest.mark.parametrize("unit", ["G", "!", "橋", "\n", "I see. ", INTRO + "\n\n", "So x = 5. Wait, let me check. "])
def test_an_endless_loop_is_a_runaway(unit):
    scanner = Scanner()
    scanner.feed(INTRO + unit * (5000 // len(unit)))
    assert scanner.runaway


@pytest.mark.parametrize(
    "text",
    [
        "-" * 9000,
        "x = [" + "0, " * 9000,
        "| yes | no |\n" * 900,
        "```c\n" + "    {0, 0, NULL},\n" * 900,
        "Chorus:\n" + "Row me home tonight\n" * 40,
    ],
    ids=["rule", "array", "table", "code", "chorus"],
)
def test_repetitive_content_is_never_a_runaway(text):
    scanner = Scanner()
    scanner.feed(text)
    assert not scanner.runaway


def test_the_span_points_at_the_fault_far_into_a_reply():
    text = filler(1) + filler(2) + filler(3) + "<|im_end|>" + filler(4)
    [finding] = scan_text(text)
    assert text[finding.start : finding.end] == "<|im_end|>"


def test_a_model_brings_its_own_control_tokens_but_markup_is_not_one():
    text = "<think>Easy.</think> It is <b>four</b>.[END_TURN]"
    assert scan_text(text) == []
    [finding] = scan_text(text, ["[END_TURN]", "<think>", "</think>", "<b>", "</b>", "", "\n", "is"])
    assert text[finding.start : finding.end] == "[END_TURN]"


def test_findings_are_bounded_and_the_last_covers_the_rest():
    text = "".join(filler(n) + "a\ufffd" for n in range(MAX_PER_KIND * 2))
    findings = scan_text(text)
    assert len(findings) == MAX_PER_KIND
    assert findings[-1].end == len(text)


def test_ftfy_is_not_imported_for_healthy_text():
    code = "import sys, tokenglass.diagnostics.detectors as d; d.scan_text('Déjà vu'); sys.exit('ftfy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("leaked", "meant"),
    [
        ("TheĠlatestĠnewsĊĊIn", "The latest news\n\nIn"),
        ("åŁ¼çİīçľĮ", "埼玉県"),
        ("AĠcafÃ©ĠðŁĺĢčĊĉend", "A café 😀\r\n\tend"),
        ("▁Hello▁world<0x0A><0xE5><0x9F><0xBC>", "Hello world\n埼"),
        ("Cut<0x0A><0xE5><0x9F>", "Cut\n<0xE5><0x9F>"),
        ("Děkuji za čaj.ĊĊAhoj", "Děkuji za čaj.\n\nAhoj"),
        ("Il-Ġimgħa\nsee youĠthen", "Il-Ġimgħa\nsee you then"),
    ],
)
def test_markers_are_mapped_back(leaked, meant):
    assert recover_markers(leaked) == meant


@pytest.mark.parametrize("text", ["", "Ġanni u Ċensu", "▁▂▃▅▇", " A space is `Ġ` in `HelloĠworld`.", "PÓŁKA"])
def test_recovery_leaves_healthy_text_alone(text):
    assert recover_markers(text) == text
