"""Measures what drafting gains and costs."""

from functools import partial

from bare_loop import BareLoop
from pairs import interleaved, report
from peer_speed import llama_server
from story import MIN_PAIRS, STORY, report_against_bare_loop, run

from tokenglass.diagnostics.bench import scenario
from tokenglass.engine import Engine, Settings, connect

PROSE_PROMPTS = [STORY, "Explain how vaccines work.", "Give me advice on learning the piano.", "Describe Rome."]


def draft(options):
    """Measures lookup drafting, on a reply that suits it, against the bare loop."""
    bare = BareLoop(options.model)
    prompt = scenario.load("code-edit").turn[0].text
    flags = ("-n", 200, "--temp", 0)
    reply = run(options.model, prompt, *flags)

    def rate():
        return run(options.model, prompt, *flags).tokens_per_second

    pairs = max(MIN_PAIRS, options.pairs // 3)
    report_against_bare_loop("A code edit that repeats its context", rate, bare, reply, pairs)


def prose(options):
    """Measures what lookup drafting costs on replies that give it little to find."""
    with Engine(model=options.model) as engine:

        def rate(number, draft_mode):
            prompt = PROSE_PROMPTS[number % len(PROSE_PROMPTS)]
            return engine.chat(prompt, seed=number, draft=draft_mode, max_tokens=160).tokens_per_second

        rates = interleaved(options.pairs, partial(rate, draft_mode="lookup"), partial(rate, draft_mode="off"))
        report("Free prose, drafting on against off", rates)


def compare_drafting(plain_backend, drafting_backend, pairs):
    """Returns pairs of speeds with and without a draft model, and how many pairs of greedy replies are the same."""
    prompts = ["Write a Python function that merges two sorted lists.", *PROSE_PROMPTS]

    def ask(backend, number):
        return backend.chat(prompts[number % len(prompts)], temperature=0, max_tokens=64)

    replies = interleaved(pairs, partial(ask, drafting_backend), partial(ask, plain_backend))
    rates = [(drafted.tokens_per_second, plain.tokens_per_second) for drafted, plain in replies]
    same_count = sum(1 for drafted, plain in replies if drafted.text == plain.text)
    return rates, same_count


def drafter(options):
    """Measures `-md` with the starter as the draft model, so -m should be a larger SmolLM2."""
    with (
        Engine(model=options.model, draft="off") as plain,
        Engine(model=options.model, model_draft=options.draft_model, draft="off") as drafting,
    ):
        rates, same_count = compare_drafting(plain, drafting, options.pairs)
    report(f"`-md` against no draft; {same_count} replies are the same", rates)


def their_drafter(options):
    """Measures the same as `drafter`, in llama-server."""
    with (
        llama_server(options.model) as plain_url,
        llama_server(options.model, "-md", options.draft_model, "--spec-type", "draft-simple") as drafting_url,
        connect(Settings(url=plain_url)) as plain,
        connect(Settings(url=drafting_url)) as drafting,
    ):
        rates, same_count = compare_drafting(plain, drafting, options.pairs)
    report(f"llama-server's `-md` against its no draft; {same_count} replies are the same", rates)
