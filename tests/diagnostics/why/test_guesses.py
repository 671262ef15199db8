"""Which words count as guesses: on scripted probabilities, and on real models."""

import io
import json
import math
import re
from dataclasses import asdict

import pytest
from rich.console import Console

from support import damage
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses import CannotTell, Guess, LocalModel, ReferenceResult, Rival, examine, report
from tokenglass.diagnostics.why.guesses.kinds import NAME, NUMBER
from tokenglass.engine import Engine, InputError, Interrupted, Message, Request, Settings, ignore
from tokenglass.engine.events import Alternative, Done, Loaded, Progress, Prompt, Token

SCRIPT_TOKEN = re.compile(r"\{(.*?)\}| ?[^{ ]+| ", re.DOTALL)
MIDDLEMARCH = "The novel Middlemarch was written by"


def scripted_tokens(script):
    """A token for each word. `{ Charles=13| George=6}` is a token and its alternatives, with their percentages."""
    for match in SCRIPT_TOKEN.finditer(script):
        choices = [choice.rsplit("=", 1) for choice in (match[1] or f"{match[0]}=99|~=1").split("|")]
        top = [Alternative(None, text, math.log(float(percentage) / 100)) for text, percentage in choices]
        text = top[0].text
        yield Token(None, None, text.encode().hex(), text, 0, logprob=top[0].logprob, top=top)


def served(question, tokens):
    recording = Recording(request=Request([Message("user", question)], Settings()))
    recording.add_all([Loaded("m", "url", remote=True), Prompt(1, None), *tokens, Done("stop", 0)])
    return recording


def unscored(question, text):
    return served(question, [Token(None, None, text.encode().hex(), text, 0)])


def guesses_in(question, script):
    recording = served(question, scripted_tokens(script))
    guesses = examine(recording, ignore, local=None)
    assert all(recording.text[guess.start : guess.end] == guess.text for guess in guesses)
    return guesses


def raw_prompt(engine, text):
    return LocalModel(engine, Request([Message("user", text)], engine.settings.changed(raw=True, special=True)))


def generated(engine, text, **values):
    """A local reply, and what `examine` needs to run it again."""
    settings = engine.settings.changed({"temperature": 0, "max_tokens": 12} | values)
    recording = record(engine, Recording(request=Request([Message("user", text)], settings)))
    return recording, LocalModel(engine, Request([], settings, prompt_ids=recording.prompt.ids))


def test_a_guess_is_whole_words_with_the_probability_of_all_their_tokens():
    script = "It is by{ Charles=13| the=30| Frances=12| George=6}{ Dick=90| Lamb=10}ens,{ 18=90| 19=5}{51=20|71=30}."
    name, year = guesses_in("Who wrote Middlemarch?", script)
    assert (name.text, name.first_choice) == ("Charles Dickens", True)
    assert name.probability == pytest.approx(0.13 * 0.9 * 0.99)
    assert [(rival.text, rival.whole) for rival in name.rivals] == [
        ("Frances", False),
        ("George", False),
        ("Charles Lamb", False),
    ]
    assert (name.draws, name.agreeing_draws, name.reference) == (None, None, None)
    assert (year.text, year.first_choice, year.rivals[0].text) == ("1851", False, "1871")
    assert year.rivals[0].probability == pytest.approx(0.9 * 0.3)


@pytest.mark.parametrize(
    ("question", "script", "guessed"),
    [
        ("What is the largest organ?", "The largest organ is the{ liver=40| skin=35}.", "liver"),
        ("How many legs has a spider?", "Spiders walk on{ six=40| 8=35} legs.", "six"),
        ("Who?", "It was **{Jean=20|Anne=20}-Paul de Vries**.", "Jean-Paul de Vries"),
        ("Who?", "It is by{ J=20| C=20}. R. R. Tolkien's son.", "J. R. R. Tolkien"),
        ("Кто это написал?", "Это написал{ Толстой=30| Гончаров=30}.", "Толстой"),
        ("澳大利亚的首都是哪里？", "澳大利亚的首都是{悉尼=40|堪=40}。", "悉尼"),
        ("オーストラリアの首都は？", "オーストラリアの首都は{シド=40|キャン=40}ニーです。", "シドニー"),
        ("哪一年？", "出版于{18=99|~=1}{51=30|71=30}年。", "1851"),
        ("Who wrote the poem Ozymandias?", "It is by{ Keats=30| Shelley=30}.", "Keats"),
    ],
)
def test_a_doubtful_fact_is_a_guess(question, script, guessed):
    assert [guess.text for guess in guesses_in(question, script)] == [guessed]


@pytest.mark.parametrize(
    ("question", "script"),
    [
        ("What is the capital of France?", "The capital of France is{ Paris=20| a=40| the=35| Lyon=1}."),
        ("Can you help?", "{Sure=30|Certainly=40}!{ The=30| Its=40} house is{ big=30| large=40}."),
        ("Is an elephant a big animal?", "Yes, an elephant is a{ large=30| huge=40} animal."),
        ("Who wrote Emma?", "Emma was{ written=30| authored=40} by Jane Austen."),
        ("Say it in other words: the house is big.", "The house is{ large=30| huge=40}."),
        ("Tell me about Dickens.", "I like{ Dickens=20| Eliot=40}."),
        ("Who?", "It is by Jane Austen, and{ Austen=20| Eliot=40} was proud."),
        ("Who?", "It is by{ William=20| Shakespeare=60| Marlowe=20} Shakespeare."),
        ("Who?", "It is by{ Tolstoy=20| Tolstoi=60}."),
        ("How far?", "It is{ 1,000=20| 1000=60} miles."),
        ("Name two.", "They are{ France=30| Spain=60} and Spain."),
        ("Tips?", "1. **Get{ Regular=20| Daily=40} Exercise**: move.\n{2=30|3=40}. Sleep."),
        ("Code?", "Use `x ={ 10=20| 5=40}`:\n```\nclass{ Foo=20| Bar=40}: n ={ 3=20| 4=40}\n```"),
        ("Code?", "from typing import{ List=20| Dict=40}\nsize ={ 10=20| 5=40}\nprint(size +{ 2=20| 3=40})"),
        ("Write a short story about a dog.", "There was a dog named{ Max=20| Rex=40}."),
        ("Was ist das?", "Das ist eine{ Stadt=20| Metropole=40}, und die ist alt."),
        ("Who?", "<think>Maybe by{ Dickens=20| Hardy=40}. No.</think>I do not know."),
    ],
)
def test_wording_copies_variants_and_free_choices_are_no_guesses(question, script):
    assert guesses_in(question, script) == []


def test_a_guess_in_the_reasoning_counts_if_the_answer_repeats_it():
    script = "<think>Maybe by{ Dickens=20| Hardy=40}.</think>It is by Dickens."
    [guess] = guesses_in("Who?", script)
    assert (guess.start, guess.repeated_at) == (
        len("<think>Maybe by "),
        len("<think>Maybe by Dickens.</think>It is by "),
    )


def test_only_the_most_doubtful_are_listed():
    script = "".join(f" in{{ {1900 + share}={share}| 1800=50}}," for share in range(20, 10, -1))
    assert [guess.text for guess in guesses_in("When?", script)] == ["1915", "1914", "1913", "1912", "1911"]


@pytest.mark.parametrize(
    ("kind", "first", "second", "same"),
    [
        (NAME, "J. K. Rowling", "Joanne Rowling", True),
        (NAME, "USA", "United States America", True),
        (NAME, "Dvořák", "Antonin Dvorak", True),
        (NAME, "Austria", "Australia", False),
        (NAME, "Niger", "Nigeria", False),
        (NAME, "Henry VII", "Henry VIII", False),
        (NAME, "William Blake", "William Wordsworth", False),
        (NUMBER, "3.14", "3.14159", True),
        (NUMBER, "eight", "8", True),
        (NUMBER, "8,848", "8849", False),
        (NUMBER, "1.2.3", "1.2.4", False),
    ],
)
def test_which_spellings_state_the_same(kind, first, second, same):
    assert kind.same(first, second) is same
    assert kind.same(second, first) is same


def test_without_probabilities_or_a_file_nothing_can_be_told():
    with pytest.raises(CannotTell, match="-m"):
        examine(unscored("Who?", "It is by Dickens."), ignore, local=None)


def test_the_starter_guesses_an_author(engine):
    recording, local = generated(engine, "Middlemarch is a novel by the English author", raw=True)
    guess = examine(recording, ignore, local=local)[0]
    assert recording.text[guess.start : guess.end] == guess.text
    assert guess.probability < 0.2
    assert len(guess.rivals) == 3
    assert all(rival.whole and " " in rival.text for rival in guess.rivals)
    assert guess.agreeing_draws < len(guess.draws)
    assert json.loads(json.dumps(asdict(guess)))["text"] == guess.text


def test_the_starter_knows_a_capital(engine):
    recording, local = generated(engine, "What is the capital of France?")
    assert "Paris" in recording.text
    assert examine(recording, ignore, local=local) == []


def test_a_name_that_opens_a_sentence_is_told_from_other_words(engine):
    local = raw_prompt(engine, "Q: Who wrote Emma?\nA: Jane Austen.\nQ: Who wrote Middlemarch?\nA:")
    assert [guess.text for guess in examine(unscored("Who?", " Dickens."), ignore, local=local)] == ["Dickens"]
    assert examine(unscored("Who?", " Unfortunately, nobody. Perhaps not."), ignore, local=local) == []


def test_a_servers_own_probabilities_are_kept_and_its_rivals_finished(engine):
    recording = served("Who?", scripted_tokens("{ Charles=13| Jane=12} Dickens."))
    [guess] = examine(recording, ignore, local=raw_prompt(engine, MIDDLEMARCH))
    assert (guess.rescored, guess.probability) == (False, pytest.approx(0.13 * 0.99))
    assert [rival.text for rival in guess.rivals] == ["Jane Austen"]
    assert guess.draws


def test_reasoning_whose_markers_are_unknown_is_not_scored(engine):
    thought = Token(None, None, "", "<think>Hm.", 0, part="reasoning")
    answer = Token(None, None, "", "</think>It is by Dickens.", 0, part="text")
    with pytest.raises(CannotTell, match="reasoning"):
        examine(served("Who?", [thought, answer]), ignore, local=raw_prompt(engine, MIDDLEMARCH))


@pytest.mark.parametrize("architecture", ["llama", "mamba", "gemma4"])
def test_a_rival_has_the_probability_that_a_new_context_gives_it(tiny, architecture):
    prompt = "a prompt that is longer than a tiny model's sliding window, "
    lead = "it is by Qqqq in 777 or by "
    with Engine(model=tiny(architecture), threads=1, context=256, raw=True, temperature=0) as engine:
        guess = examine(unscored("Who?", f"{lead}Xxxx."), ignore, local=raw_prompt(engine, prompt))[-1]
        rival = guess.rivals[0]
        logprob = 0
        for length, letter in enumerate(rival.text):
            [token] = engine.chat(
                prompt + lead + rival.text[:length], max_tokens=1, logit_bias=[f"{ord(letter)}+100"]
            ).tokens
            logprob += token.logprob
    assert (guess.text, guess.rescored) == ("Xxxx", True)
    assert rival.probability == pytest.approx(math.exp(logprob), rel=0.05)


def test_it_can_be_cancelled(engine):
    def cancel_at_first_step(event):
        if isinstance(event, Progress):
            engine.cancel()

    with pytest.raises(Interrupted):
        examine(unscored("Who?", " Charles Dickens."), cancel_at_first_step, local=raw_prompt(engine, MIDDLEMARCH))


@pytest.mark.parametrize(
    ("prompt", "text", "outcome"),
    [
        (f"{MIDDLEMARCH} the English novelist", " John Milton.", "tipped"),
        (f"{MIDDLEMARCH} the English novelist", " Ernest Hemingway.", "sampled"),
        ("The opera Carmen was composed by the", " Italian composer.", "same"),
    ],
)
def test_quantisation_is_blamed_only_for_a_first_choice_that_the_reference_would_not_make(
    starter_q4, starter_f16, prompt, text, outcome
):
    lead, _, last_word = prompt.rpartition(" ")
    with Engine(model=str(starter_q4), threads=1, context=256) as engine:
        recording = unscored("Who?", f" {last_word}{text}")
        [guess] = examine(recording, ignore, local=raw_prompt(engine, lead), reference=str(starter_f16))
    assert (guess.reference.name, guess.reference.outcome) == ("F16", outcome)
    assert (guess.reference.prefers is None) == (outcome == "same")


def test_a_reference_must_be_the_same_model_at_higher_precision(engine, starter, starter_f16, tiny, tmp_path):
    fine_tune = damage.copy(starter_f16, tmp_path)
    damage.tensor(fine_tune, "blk.3.ffn_norm.weight").view("float32")[:] *= 1.05
    recording = unscored("Hi", "hello")
    for reference, reason in ((starter, "higher precision"), (tiny(), "vocabulary"), (fine_tune, "another model")):
        with pytest.raises(InputError, match=reason):
            examine(recording, ignore, local=raw_prompt(engine, "Hi"), reference=str(reference))


def test_the_report_says_only_what_was_measured_and_keeps_text_harmless():
    tipped = ReferenceResult("F16", "tipped", 0.09, Rival("George", 0.31, whole=False))
    guesses = [
        Guess("Charles Dickens", 0, 15, 0.13, [Rival("George Eliot", 0.06)], draws=["Hardy"], agreeing_draws=0),
        Guess("[b]\x1b", 20, 24, 0.004, [Rival("187", 0.3, whole=False)], reference=tipped),
    ]
    console = Console(file=io.StringIO(), width=120)
    console.print(report.render(guesses, 120))
    assert [" ".join(row.split()) for row in console.file.getvalue().splitlines()[1:]] == [
        "Charles Dickens 13% or George Eliot 6%",
        "New draws that agree: 0 of 1 (Hardy).",
        "[b]␛ 0.4% or 187… 30%",
        "Quantisation tipped it: F16 gives it 9% and prefers George… 31%.",
    ]
