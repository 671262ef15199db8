"""Whether sampling is reproducible and obeys its settings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenglass.configs import SPECS
from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine.worker.sequence import Sequence

_NEUTRAL = {name: spec.default for name, spec in SPECS.items() if spec.group == "Sampling"}
_NEUTRAL |= {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_REINSTALL = "The sampler in this build is faulty. Reinstall llama-cpp-python."
Chances = dict[int, float]


def seed(exam: Exam) -> Result:
    length = 4 if exam.quick else 10

    def draw(number: int) -> list[int]:
        with exam.lab.sequence(exam.settings) as sequence:
            sequence.prefill(prompt := prose_tokens(sequence.vocab, length))
            with sequence.sampler(exam.settings.changed(_NEUTRAL, temperature=3.0), number, prompt) as sampler:
                while len(sequence.tokens) < 2 * length and (choice := sampler.sample(sequence.logits())):
                    sequence.decode([choice.token])
            return sequence.tokens[len(prompt) :]

    first, again, other = draw(1), draw(1), draw(2)
    evidence = {"seed_1": first, "seed_1_again": again, "seed_2": other}
    if not first:
        return Result("skip", "The logits are not finite.")
    if first != again:
        advice = "The logits or the sampler vary between runs. Try -t 1, then --device none."
        return Result("fail", "The same seed gave different tokens.", evidence, advice)
    if first == other:
        return Result("fail", "Different seeds gave the same tokens at temperature 3.", evidence, _REINSTALL)
    return Result("pass", "A seed reproduces its tokens, and another seed gives others.", evidence)


def settings(exam: Exam) -> Result:
    with exam.lab.sequence(exam.reference.changed(context=256)) as sequence:
        return _effects(exam, sequence)


def _effects(exam: Exam, sequence: Sequence) -> Result:
    """On made-up logits, so that the right effect is known whatever the model is."""
    vocab = sequence.vocab
    logits = np.full(vocab.size, -20, np.float32)
    words = [token for token in dict.fromkeys(prose_tokens(vocab, 200)) if vocab.bytes_of(token).strip().isalpha()][:16]
    logits[words] = np.linspace(4, 1, len(words))
    best, a, b, c = words[:4]

    def chances(values: dict[str, Any]) -> Chances:
        history = [a, b, c, best, best, a, b, c]
        with sequence.sampler(exam.settings.changed(_NEUTRAL | values), 0, history) as sampler:
            sampler.sample(logits)
            return sampler.distribution()

    plain = chances({})

    def lowered(got: Chances) -> bool:
        return got.get(best, 0) / got[words[-1]] < 0.9 * plain[best] / plain[words[-1]]

    effects: dict[str, tuple[Any, Callable[[Chances], bool]]] = {
        "temperature": (0.5, lambda got: got[best] > 1.2 * plain[best]),
        "top_k": (3, lambda got: len(got) == 3),
        "top_p": (0.5, lambda got: 0.5 <= sum(plain[token] for token in got) < 0.5 + plain[best]),
        "min_p": (0.5, lambda got: got.keys() == {token for token, p in plain.items() if p >= plain[best] / 2}),
        "repeat_penalty": (1.5, lowered),
        "presence_penalty": (1.0, lowered),
        "frequency_penalty": (1.0, lowered),
        "dry_multiplier": (1.0, lowered),
    }
    works = {name: bool(holds(chances({name: value}))) for name, (value, holds) in effects.items()}
    works["repeat_last_n"] = not lowered(chances({"repeat_penalty": 1.5, "repeat_last_n": 3}))
    if idle := [name for name, worked in works.items() if not worked]:
        return Result("fail", f"These settings do not have their effect: {', '.join(idle)}.", works, _REINSTALL)
    return Result("pass", f"Each of {len(works)} settings changes the distribution as it should.", works)


CHECKS = group("sampler", seed, settings)
