"""The fault is the server's, in some way that no earlier cause names."""

from tokenglass.diagnostics.compare.reference import OWN_REPLIES, SAME_FILE
from tokenglass.diagnostics.detectors.findings import kinds_at
from tokenglass.diagnostics.why.causes.cause import REPORT_IT, Blamed, Cause, Ruling, blamed_with_cures, unblamed
from tokenglass.diagnostics.why.inquiry import Effect, Inquiry
from tokenglass.diagnostics.why.subjects.server import ServerReply
from tokenglass.diagnostics.why.trials import UNCHANGED
from tokenglass.engine import structured

_THE_CLIENTS_CAUSES = {"messages", "sampler"}


def test(inquiry: Inquiry) -> Ruling | None:
    server = inquiry.subject
    if not isinstance(server, ServerReply) or not inquiry.symptom or inquiry.symptom.is_structural:
        return None
    against_file = _against_its_file(inquiry, server)
    if isinstance(against_file, Blamed) or "computation" in inquiry.ruled_out:
        return against_file
    return _by_restarting(inquiry, server) or against_file or _by_elimination(inquiry)


def _against_its_file(inquiry: Inquiry, server: ServerReply) -> Ruling | None:
    """Run the same draws on the server's file, with the same prompt and samplers."""
    stand_in = server.stand_in
    if stand_in is None or not stand_in.takes(UNCHANGED) or not server.is_matched_by_its_file:
        return None
    experiment = inquiry.test_against(stand_in, UNCHANGED, server.runner)
    if experiment.effect is Effect.CURES:
        summary = f"The {inquiry.symptom} comes from the server, and not from its file. {experiment.account}"
        return Blamed("server", summary, f"Check the server's flags. If they are right: {REPORT_IT}", basis=SAME_FILE)
    if experiment.effect is Effect.UNKNOWN and "computation" in inquiry.ruled_out:
        return None  # the fault is too rare for this, and the server's tokens are known to be its file's
    return unblamed(experiment)


def _by_restarting(inquiry: Inquiry, server: ServerReply) -> Blamed | None:
    cures = server.cures_by_restarting(in_several_draws=True)
    if not cures:
        return None
    summary = f"The server computes this reply wrongly, which gives the {inquiry.symptom}."
    return blamed_with_cures(inquiry, summary, cures, REPORT_IT, basis=None)


def _by_elimination(inquiry: Inquiry) -> Blamed | None:
    """Without its file, only a text that no working model writes can be laid on the server."""
    symptom = inquiry.symptom
    if not symptom.is_beyond_a_working_model or not _THE_CLIENTS_CAUSES.issubset(inquiry.ruled_out):
        return None
    if kinds_at("decoding").issuperset(symptom.kinds) and "decoding" in inquiry.ruled_out:
        return None  # the model was asked for such text, or is weak enough to write bytes that are no character
    if structured.constrains(inquiry.subject.recording.request.settings):
        return None  # a grammar can force any text
    control = inquiry.control()
    if not control.is_mostly_faulty:
        return None
    summary = (
        f"The server, or the file that it runs, causes the {symptom}: no working model writes that, and neither the "
        f"conversation nor the samplers explain it. Unchanged: {control}."
    )
    basis = OWN_REPLIES._replace(blind_to="whether the fault is the server's own or its model file's")
    return Blamed("server", summary, f"-m FILE would tell which. {REPORT_IT}", basis=basis)


CAUSE = Cause("server", "the rest of the server", test)
