"""Runs chat, doctor, why and embed on every model of the zoo, and prints the table in docs/zoo.md.

It exits with 1 if a healthy model is blamed. Arguments choose models by a part of their name; see `make zoo`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tokenglass.diagnostics.render import markdown


class Model(NamedTuple):
    repository: str
    kind: str  # "encoder", "base" or "chat"
    is_large: bool = False  # it gets only `doctor --quick`, unless --full is given


ZOO = (
    Model("intfloat/e5-small-v2", "encoder"),
    Model("distilbert/distilgpt2", "base"),
    Model("openai-community/gpt2", "base"),
    Model("HuggingFaceTB/SmolLM2-135M-Instruct", "chat"),
    Model("HuggingFaceTB/SmolVLM-256M-Instruct", "chat"),
    Model("HuggingFaceTB/SmolLM2-360M-Instruct", "chat"),
    Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", "chat", is_large=True),
    Model("HuggingFaceTB/SmolLM3-3B", "chat", is_large=True),
)
QUANTS = ("Q8_0", "Q4_K_M", "F16")  # F16 is only compared with its original
QUESTIONS = ("What is the capital of France?", "And of Italy?")
# The second text is near the first in meaning, and the third is far from it.
TEXTS = ("The cat sat on the mat.", "A kitten rests on a rug.", "Interest rates rose sharply in March.")
COLUMNS = ["Model", "Chat", "doctor", "Warnings", "KL, same top", "why", "embed: near, far"]
NOT_RUN = "–"
OUTPUT = Path("build/zoo/results")
TOKENGLASS = str(Path(sys.executable).with_name("tokenglass"))


def dot(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


class Subject:
    """One model at one quantisation. `chat`, `why`, `doctor` and `embed` each run a command and return its cells."""

    def __init__(self, model, quant):
        self.model = model
        self.is_quantised = quant != "F16"
        self.name = f"{model.repository.partition('/')[2]} {quant}"
        self.spec = f"{model.repository}:{quant}"
        self.false_alarms = []  # the models are healthy, so whatever blames one is Tokenglass's mistake
        self.last_trace = None

    def run_command(self, label, *arguments):
        """Runs Tokenglass with --json, keeps the output in a file, and returns it parsed."""
        command = [TOKENGLASS, *map(str, arguments), "--json"]
        start = time.monotonic()
        result = subprocess.run(command, capture_output=True, text=True)
        print(f"{self.name}: {label}, {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        if result.returncode not in (0, 1):  # 1 means only that a fault was found
            last_line = result.stderr.strip().splitlines()[-1]
            raise RuntimeError(f"{label}: {last_line}")
        (OUTPUT / f"{self.name} {label}.json").write_text(result.stdout)
        return json.loads(result.stdout)

    def get_replies(self):
        """Has a base model continue a text, and a chat model answer two questions in one conversation."""
        run = ("run", "-m", self.spec, "--seed", 1, "-n", 64, "--reasoning-budget", 24)
        if self.model.kind == "base":
            return [self.run_command("chat", *run, "--raw", "The capital of France is")]
        first = self.run_command("chat", *run, "--save", QUESTIONS[0])
        second = self.run_command("chat 2", *run, "--resume", first["conversation"], QUESTIONS[1])
        return [first, second]

    def chat(self):
        replies = self.get_replies()
        self.last_trace = replies[-1]["trace"]
        kinds = set()
        for reply in replies:
            kinds.update(finding["kind"] for finding in reply["findings"])
        self.false_alarms += sorted(kinds - {"repetition"})  # a small model does loop by itself
        return ", ".join(sorted(kinds)) or "clean"

    def why(self):
        verdict = self.run_command("why", "why", self.last_trace)["verdict"]
        if verdict not in ("healthy", "model", "sampling"):  # those two are for a small model's own loop
            self.false_alarms.append(f"why: {verdict}")
        return verdict

    def doctor(self, *, quick):
        """Returns three cells: the counts of checks, those that warned, and the quantisation error."""
        arguments = ["doctor", "-m", self.spec, "--original", self.model.repository]
        if not self.is_quantised:
            arguments += ["--only", "original"]
        if quick:
            arguments.append("--quick")
        checks = self.run_command("doctor", *arguments)["checks"]
        self.false_alarms += [check["id"] for check in checks if check["status"] == "fail"]

        counts = Counter(check["status"] for check in checks)
        summary = f"{counts['pass']} pass, {counts['fail']} fail"
        if quick:
            summary += ", quick"
        warnings = ", ".join(check["id"] for check in checks if check["status"] == "warn")
        logits = next(check["evidence"] for check in checks if check["id"] == "original.logits")
        divergence = f"{logits['mean_kl']:.2g}, {logits['same_top_token']:.0%}" if logits else NOT_RUN
        return [summary, warnings or "none", divergence]

    def embed(self):
        arguments = ["embed", "-m", self.spec]
        for text in TEXTS:
            arguments += ["--text", text]
        items = self.run_command("embed", *arguments)["data"]
        anchor, near, far = (item["embedding"] for item in items)
        return f"{dot(anchor, near):.3f}, {dot(anchor, far):.3f}"

    def table_row(self, *, full):
        """Runs every command that suits this subject, and returns a cell for each of COLUMNS."""
        chat_cell = NOT_RUN
        why_cell = NOT_RUN
        if self.is_quantised and self.model.kind != "encoder":
            chat_cell = self.chat()
            why_cell = self.why()
        doctor_cells = self.doctor(quick=self.model.is_large and not full)
        embed_cell = self.embed() if self.is_quantised else NOT_RUN
        return [self.name, chat_cell, *doctor_cells, why_cell, embed_cell]


def choose_subjects(names):
    """Yields the subjects that match any of these names, or all of them if there is no name."""
    for model in ZOO:
        for quant in QUANTS:
            subject = Subject(model, quant)
            if not names or any(name in subject.spec for name in names):
                yield subject


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--full", action="store_true", help="the full doctor on the large models too")
    options = parser.parse_args()
    OUTPUT.mkdir(parents=True, exist_ok=True)

    rows = []
    false_alarms = []
    for subject in choose_subjects(options.names):
        try:
            rows.append(subject.table_row(full=options.full))
        except RuntimeError as error:
            subject.false_alarms.append(str(error))
        false_alarms += [f"{subject.name}: {alarm}" for alarm in subject.false_alarms]
    print(markdown.table(COLUMNS, rows))
    if false_alarms:
        sys.exit("\n".join(false_alarms))


if __name__ == "__main__":
    main()
