"""Every chat template that llama.cpp collects, on a tiny model whose control tokens are that template's tags."""

import re
from functools import reduce

import pytest

from support.templates import HARMONY, REPLIES, model_for
from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.events import Done, Token
from tokenglass.engine.text import template
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.parser import parse, spell, split
from tokenglass.engine.text.reply_markers import derive_framing


@pytest.fixture(scope="module")
def worker():
    with Engine(threads=1, context=8192, max_tokens=0, thinking="on") as engine:
        yield engine


def named(templates, part):
    return next(source for name, source in templates.items() if part in name)


def scripted(engine, messages, text, **values):
    """A real prompt, and then `text` as the reply, a tag or a word at a time. `text` may depend on the prompt."""
    recording = Recording(request=Request(messages, engine.settings.changed(values)))
    for event in engine.generate(recording.request):
        if isinstance(event, Done):
            for piece in re.findall(r"<[^<>]*>|\s*[^\s<]+|\s+|<", text(recording)):
                recording.add(Token(0, None, "", piece, 0.0))
        recording.add(event)
    return recording


@pytest.mark.slow
def test_a_three_turn_chat_with_reasoning_parses_renders_and_raises_no_finding(templates, worker, tmp_path):
    for name, source in templates.items():
        model = model_for(source, tmp_path / f"{name}.gguf")
        messages = []
        reasoned, plain = next((pair for key, pair in REPLIES.items() if re.search(key, name)), ("", "{a}"))
        for turn in range(3):
            thought = f"I should weigh point {turn} first."
            answer = f"The answer is {turn}, as you guessed."

            def text(recording, turn=turn, thought=thought, answer=answer, reasoned=reasoned, plain=plain):
                if reasoned is None or (turn == 1 and plain and not recording.opener):
                    return plain.format(a=answer)
                opener = "" if recording.opener else "<think>\n"
                usual = opener + "{r}\n</think>\n\n{a}"
                return (reasoned or usual).format(r=thought, a=answer)

            messages.append(Message("user", f"Question number {turn}?"))
            reply = scripted(worker, messages, text, model=model)
            report = reply.report()
            assert (report["content"].strip(), report["findings"]) == (answer, []), name
            assert report["reasoning"] == (thought if thought in reply.text else None), name
            if "ASR" not in name:  # it transcribes sound, and shows no text of the user's
                said = [split(message.parts).answer.strip() for message in messages]
                assert re.search(".*".join(map(re.escape, said)), reply.prompt.text, re.DOTALL), name
            for marker in (*reply.framing.leads, *reply.framing.ends):
                assert not re.search(rf"({re.escape(marker)}\s*){{2}}", reply.prompt.text), (name, marker)
            # From a messages file, a reply is bare text. It must give the same prompt as its parts do.
            bare = [Message(message.role, message.content) for message in messages]
            assert worker.chat(bare, model=model).prompt.ids == reply.prompt.ids, name
            messages.append(Message("assistant", reply.parts))
    assert len(templates) == 78


@pytest.mark.slow
def test_no_public_template_fails_the_checks_that_need_no_training(templates, worker, tmp_path):
    checks = "renders", "system", "generation_prompt", "bos", "markers"
    for name, source in templates.items():
        settings = worker.settings.changed(model=model_for(source, tmp_path / f"{name}.gguf"), thinking="auto")
        results = examine(worker, settings, [f"template.{name}" for name in checks], True)
        assert [each.summary for each in results if each.status == "fail"] == [], name


def test_a_real_leak_still_shows_among_the_markers(templates, worker, tmp_path):
    model = model_for(named(templates, "gpt-oss"), tmp_path / "m.gguf")
    text = HARMONY.format(a="Paris.<|end|><|start|>user<|message|>And of Italy?")
    (finding,) = scripted(worker, [Message("user", "Hi")], lambda _: text, model=model).findings
    assert (finding.kind, text[finding.start :][:7]) == ("special_token_leak", "<|end|>")


@pytest.mark.parametrize("key", ["gpt-oss", "Solar", "Kimi-K3", "muse-", "r7b"])
def test_a_reply_that_is_cut_after_any_token_is_no_leak(key, templates, worker, tmp_path):
    model = model_for(named(templates, key), tmp_path / "m.gguf")
    whole = next(pair[0] for keys, pair in REPLIES.items() if key in keys).format(r="Hmm.", a="Yes.")
    for end in (found.end() for found in re.finditer(r">|\w(?=<)", whole) if whole[found.end() - 1 :][:2] != "|>"):
        assert scripted(worker, [Message("user", "Hi")], lambda _, end=end: whole[:end], model=model).findings == []


def test_a_stream_cut_anywhere_gives_the_same_parts(templates):
    for key, forms in REPLIES.items():
        framing = derive_framing(conventions(named(templates, key.partition("|")[0])))
        for text in (form.format(r="a <b> c", a="d [e] <|f") for form in forms if form):
            for step in (1, 2, 3, 7):
                cuts = (text[at : at + step] for at in range(0, len(text), step))
                parts = reduce(lambda parts, piece, framing=framing: parse(piece, parts, framing=framing), cuts, ())
                assert (parts, spell(parts)) == (parse(text, framing=framing), text)


@pytest.mark.parametrize(
    ("name", "values", "seen"),
    [
        ("Qwen3.5", {"thinking": "off"}, "<think>\n\n</think>\n\n"),
        ("DeepSeek-V3.1", {"thinking": "on"}, "<｜Assistant｜><think>"),
        ("granite-3.3", {"thinking": "on"}, "<think></think>"),
        ("Cohere2", {"thinking": "off"}, "<|START_THINKING|><|END_THINKING|>"),
        ("MiniMax-M3", {"thinking": "off"}, "ai\n</mm:think>"),
        ("Kimi-K3", {"thinking": "off"}, "<|open|>response<|sep|>"),
        ("Hy3", {"thinking": "on"}, "reasoning_effort:high"),
        ("Solar", {"thinking": "off"}, "<|think|><|end|>"),
        ("Nemotron-Nano-v2", {"thinking": "off"}, "<think></think>"),
        ("Seed-OSS", {"thinking": "off"}, "skip the thinking"),
        ("Seed-OSS", {"reasoning_budget": 512}, "512"),
        ("gpt-oss", {"reasoning_effort": "high"}, "Reasoning: high"),
        ("muse-glimmer", {"reasoning_effort": "low"}, "Reasoning strength: low"),
        ("gpt-oss", {"chat_template_kwargs": {"model_identity": "You are odd."}}, "You are odd."),
        ("translategemma", {"chat_template_kwargs": {"source_lang_code": "fr", "target_lang_code": "de"}}, "German"),
    ],
)
def test_a_setting_reaches_whichever_variable_the_template_reads(name, values, seen, templates):
    source = named(templates, name)
    settings = Settings(**values)
    usual, changed = (template.render(source, [Message("user", "Hi")], settings=s) for s in (Settings(), settings))
    assert (seen in changed, changed != usual, list(conventions(source).notices(settings))) == (True, True, [])


def test_what_a_template_does_not_read_is_named(templates):
    def idle(name, **values):
        return " ".join(conventions(named(templates, name)).notices(Settings(**values)))

    assert "--reasoning-effort low" in idle("gpt-oss", thinking="off")
    assert "needs --thinking on" in idle("V4-Flash", reasoning_effort="high")
    assert "reads no effort" in idle("Qwen3.5", reasoning_effort="low")
    assert "enable_thinkng" in idle("Qwen3.5", chat_template_kwargs='{"enable_thinkng": false}')
    with pytest.raises(InputError, match="Supported values: high, medium, low"):
        template.render(named(templates, "Horizon"), [Message("user", "Hi")], settings=Settings(reasoning_effort="max"))


def test_a_template_that_wants_a_list_of_parts_gets_one():
    source = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"
    chat = [Message("user", "a"), Message("assistant", "b"), Message("user", "c")]
    assert template.render(source, chat) == "user:a;assistant:b;user:c;"


@pytest.mark.parametrize(
    ("name", "start", "closing"),
    [
        ("Qwen3.5", "", "\n</think>\n\n"),
        ("Qwen3-0.6B", "<think>", "\n</think>\n\n"),
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("Cohere2", "", "<|END_THINKING|><|START_TEXT|>"),
    ],
)
@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_closes_the_reasoning_as_the_model_would(name, start, closing, budget, templates, worker, tmp_path):
    letters = [f"{token}+30" for token in range(ord("a"), ord("z"))]
    settings = worker.settings.changed(model=model_for(named(templates, name), tmp_path / "m.gguf"), logit_bias=letters)
    settings = settings.changed(reasoning_budget=budget, max_tokens=budget + len(closing) + 3, seed=1, stop="\n\n")
    reply = Recording(request=Request([Message("user", "Hi")], settings, prefix=start))
    for event in worker.generate(reply.request):
        reply.add(event)
    assert "".join(token.text for token in reply.tokens if token.forced) == closing
    thought, answer, still_open = split(reply.parts)
    assert (len(thought), still_open, answer.isalpha()) == (budget, False, True)
    assert "special_token_leak" not in {finding.kind for finding in reply.findings}
