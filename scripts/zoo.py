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

from tokenglass.diagnostics.render import markdown

ZOO = {  # each with its kind, and whether it gets only `doctor --quick` unless --full is given
    "intfloat/e5-small-v2": ("encoder", False),
    "distilbert/distilgpt2": ("base", False),
    "openai-community/gpt2": ("base", False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("chat", False),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("chat", False),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("chat", False),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("chat", True),
    "HuggingFaceTB/SmolLM3-3B": ("chat", True),
}
QUANTS = ("Q8_0", "Q4_K_M", "F16")  # F16 is only compared with its original
QUESTIONS = ("What is the capital of France?", "And of Italy?")
TEXTS = ("The cat sat on the mat.", "A kitten rests on a rug.", "Interest rates rose sharply in March.")
OUTPUT = Path("build/zoo/results")


class Subject:
    def __init__(self, model, quant):
        self.name, self.spec, self.blamed = f"{model.partition('/')[2]} {quant}", f"{model}:{quant}", []
        self.original = "--original", model

    def call(self, label, *arguments):
        command = [str(Path(sys.executable).with_name("tokenglass")), *map(str, arguments), "--json"]
        began, result = time.monotonic(), subprocess.run(command, capture_output=True, text=True)
        print(f"{self.name}: {label}, {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
        if result.returncode not in (0, 1):
            raise RuntimeError(f"{label}: {result.stderr.strip().splitlines()[-1]}")
        (OUTPUT / f"{self.name} {label}.json").write_text(result.stdout)
        return json.loads(result.stdout)

    def chat(self, kind):
        common = "run", "-m", self.spec, "--seed", 1, "-n", 64, "--reasoning-budget", 24
        if kind == "base":
            replies = [self.call("chat", *common, "--raw", "The capital of France is")]
        else:
            replies = [self.call("chat", *common, "--save", QUESTIONS[0])]
            replies += [self.call("chat 2", *common, "--resume", replies[0]["conversation"], QUESTIONS[1])]
        self.trace, kinds = replies[-1]["trace"], {each["kind"] for reply in replies for each in reply["findings"]}
        self.blamed += sorted(kinds - {"repetition"})  # a small model does loop by itself
        return ", ".join(sorted(kinds)) or "clean"

    def doctor(self, quick):
        only = ["--only", "original"] * self.spec.endswith(":F16")
        checks = self.call("doctor", "doctor", "-m", self.spec, *self.original, *only, *["--quick"] * quick)["checks"]
        self.blamed += [check["id"] for check in checks if check["status"] == "fail"]
        counts = Counter(check["status"] for check in checks)
        warned = ", ".join(check["id"] for check in checks if check["status"] == "warn")
        cost = next(check["evidence"] for check in checks if check["id"] == "original.logits")
        kl = f"{cost['mean_kl']:.2g}, {cost['same_top_token']:.0%}" if cost else "–"
        return f"{counts['pass']} pass, {counts['fail']} fail" + ", quick" * quick, warned or "none", kl

    def why(self):
        verdict = self.call("why", "why", self.trace)["verdict"]
        self.blamed += [f"why: {verdict}"] * (verdict in ("runtime", "model_file"))
        return verdict

    def embed(self):
        texts = [part for text in TEXTS for part in ("--text", text)]
        vectors = [each["embedding"] for each in self.call("embed", "embed", "-m", self.spec, *texts)["data"]]
        near, far = (sum(a * b for a, b in zip(vectors[0], other, strict=True)) for other in vectors[1:])
        return f"{near:.3f}, {far:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--full", action="store_true", help="the full doctor on the large models too")
    options, rows, blamed = parser.parse_args(), [], []
    OUTPUT.mkdir(parents=True, exist_ok=True)
    for model, (kind, large) in ZOO.items():
        for subject in (Subject(model, quant) for quant in QUANTS):
            if options.names and not any(name in subject.spec for name in options.names):
                continue
            try:
                whole = not subject.spec.endswith(":F16")
                chat, why = (subject.chat(kind), subject.why()) if whole and kind != "encoder" else ("–", "–")
                checked = subject.doctor(large and not options.full)
                rows.append([subject.name, chat, *checked, why, subject.embed() if whole else "–"])
            except RuntimeError as error:
                subject.blamed.append(str(error))
            blamed += [f"{subject.name}: {each}" for each in subject.blamed]
    print(markdown.table(["Model", "Chat", "doctor", "Warnings", "KL, same top", "why", "embed: near, far"], rows))
    sys.exit("\n".join(blamed) or 0)


if __name__ == "__main__":
    main()
