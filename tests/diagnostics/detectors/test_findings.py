"""The table of the kinds of finding."""

import pytest

from tokenglass.diagnostics.detectors import Scanner, scan_text
from tokenglass.diagnostics.detectors.findings import KINDS, Finding


def test_a_kind_that_is_not_declared_is_refused():
    with pytest.raises(ValueError, match="declare it in KINDS"):
        Finding("new_kind", 0, 1, "Seen.", "A cause.", "Advice.")


def test_a_program_sees_a_kind_as_a_plain_string():
    (finding,) = scan_text("Four.<|im_end|>")
    assert type(finding.kind) is str
    assert list(vars(finding)) == ["kind", "start", "end", "message", "cause", "advice", "field"]


def test_a_detector_is_explained_only_by_declared_kinds():
    named = {kind for detector in Scanner([])._detectors for kind in detector.explained_by}
    assert named and named <= KINDS.keys()
