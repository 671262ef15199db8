"""Measures the speed targets as ratios of interleaved pairs, and prints them as Markdown.

    python scripts/speed.py [--pairs N] [-m MODEL] [PART ...]

The parts are the functions in PARTS. Run it on an idle machine. `tui` needs tmux, and `peers` and `load_peer` need
llama.cpp's programs on PATH. The two drafters and `tune` run only when they are named.
"""

import os
import sys
from pathlib import Path

from bare_loop import BareLoop
from beside_load import load, load_peer
from draft_speed import draft, drafter, prose, their_drafter
from pairs import TABLE_HEAD, interleaved, parts_parser, report, temporary_home
from peer_speed import peers
from story import MIN_PAIRS, STORY, STORY_FLAGS, report_against_bare_loop, run
from terminal_speed import startup, tui
from tuning import tune

from tokenglass.diagnostics.bench import scenario
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.job import JobModule
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import STARTER

SCRIPTS = Path(__file__).parent
ROOT = SCRIPTS.parent
VOCABULARY_SIZES = (49152, 151936, 262144)
OVERHEAD_TOKENS = 300


def decode(options):
    """Measures decoding in `tokenglass run` against the bare loop."""
    bare = BareLoop(options.model)
    reply = run(options.model, STORY, *STORY_FLAGS)

    def rate():
        return run(options.model, STORY, *STORY_FLAGS).tokens_per_second

    report_against_bare_loop("Decode in `run`, recording on", rate, bare, reply, options.pairs)


def prefill(options):
    """Measures the prefill in `tokenglass run` against the bare loop."""
    bare = BareLoop(options.model)
    text = scenario.words(380)
    prompt_ids = run(options.model, text, "-n", 1).prompt.ids

    def rate(_):
        reply = run(options.model, text, "-n", 1)
        return len(prompt_ids) / reply.ttft_ms * 1000

    rates = interleaved(options.pairs, rate, lambda _: bare.prefill_rate(prompt_ids))
    report("Prefill, from request to first token", rates)


def report_overhead(model, vocabulary_size, pairs):
    bare = BareLoop(model)
    decode_gaps = JobModule("decode_gaps")
    settings = {"seed": 1, "max_tokens": OVERHEAD_TOKENS, "ignore_eos": True, "draft": "off", "stop_loops": False}
    with Engine(model=model, **settings) as engine:

        def gaps(*, as_with_device):
            engine.call(decode_gaps.start_timing, as_with_device)
            request = Request([Message("user", STORY)], engine.settings)
            record(engine, Recording(request=request))
            return engine.call(decode_gaps.mean_gaps)

        def sampling_ms(_):
            return bare.sampling_ms(OVERHEAD_TOKENS)

        whole_gaps = interleaved(pairs, lambda _: gaps(as_with_device=False)[0], sampling_ms)
        blocking_gaps = interleaved(pairs, lambda _: gaps(as_with_device=True)[1], sampling_ms)
    report(f"Outside `llama_decode`, {vocabulary_size:,} tokens", whole_gaps, "ms")
    report(f"The part that a device waits for, {vocabulary_size:,} tokens", blocking_gaps, "ms")


def overhead(options):
    """Measures the time per token outside llama_decode, on tiny models, against llama.cpp's default sampler chain."""
    sys.path.insert(0, str(ROOT / "tests"))
    os.environ["PYTHONPATH"] = str(SCRIPTS)  # so that the worker finds decode_gaps.py
    from support import tiny

    for size in VOCABULARY_SIZES:
        model = tiny.write(Path(os.environ["TOKENGLASS_HOME"], f"{size}.gguf"), vocabulary=size)
        report_overhead(str(model), size, options.pairs)


def resume(options):
    """Measures reopening a long conversation from its disk cache, against prefilling it again."""
    run(options.model, scenario.words(3400), "-n", 8, "-c", 8192, "--save")

    def reopen(*flags):
        return run(options.model, "Go on.", "-n", 2, "-c", 8192, "--continue", *flags)

    times = interleaved(
        max(MIN_PAIRS, options.pairs // 5),
        lambda _: reopen().ttft_ms,
        lambda _: reopen("--resume-limit-mb", 0).ttft_ms,
    )
    prompt_tokens = reopen().prompt_tokens
    report(f"First token on reopening {prompt_tokens:,} tokens, against a prefill", times, "ms")


def turns(options):
    """Counts the tokens that the twentieth turn of a chat prefills, against those that are new in it."""
    messages = []
    earlier_tokens = 0
    with Engine(model=options.model, max_tokens=24, seed=1) as engine:
        for turn in range(20):
            messages.append(Message("user", f"Tell me fact number {turn} about the sea."))
            reply = engine.chat(messages)
            messages.append(Message("assistant", reply.text))
            new_tokens = reply.prompt_tokens - earlier_tokens
            earlier_tokens = reply.kv_used
    prefilled = reply.prompt_tokens - reply.cached_tokens
    report(f"Prefilled at turn 20 against new, of {reply.prompt_tokens}", [(prefilled, new_tokens)], "tokens")


DEFAULT_PARTS = (decode, tui, prefill, overhead, load, load_peer, resume, draft, prose, turns, startup, peers)
PARTS = {part.__name__: part for part in (*DEFAULT_PARTS, drafter, their_drafter, tune)}


def main():
    parser = parts_parser(__doc__, PARTS)
    parser.add_argument("--pairs", type=int, default=15)
    options = parser.parse_args()
    # The models are found before the home changes, so that those already converted are used.
    options.model = str(resolve(options.model))
    options.draft_model = str(resolve(STARTER))
    parts = [PARTS[name] for name in options.parts]

    print(TABLE_HEAD)
    with temporary_home():
        for part in parts or DEFAULT_PARTS:
            part(options)


if __name__ == "__main__":
    main()
