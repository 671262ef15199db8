"""`original.template` and `original.tokenizer`, on sample chats and on the user's own messages."""

import json

import pytest

from support import damage
from support.faults import FAULTS
from support.tiny import CHATML, WIDTH
from tokenglass.configs import Settings
from tokenglass.diagnostics.compare.original.source import Original
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.original.template import template
from tokenglass.diagnostics.doctor.original.tokenizer import tokenizer
from tokenglass.engine import Message
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources.original import fetch
from tokenglass.engine.models.sources.stores import STARTER

GREETING = [Message("user", "Hello")]
TOOLS = json.dumps([{"name": "look_up", "parameters": {"type": "object", "properties": {}}}])


def with_content(expression):
    return CHATML.replace("m.content", expression)


def replaced(source, old, new):
    assert old in source
    return source.replace(old, new)


@pytest.fixture
def compare(lab, tiny, tmp_path):
    """Checks a tiny model that has the first template against a checkpoint that has the second."""

    def run(source, original_source=CHATML, messages=(), **settings):
        (tmp_path / "config.json").write_text(json.dumps({"hidden_size": WIDTH}))
        (tmp_path / "chat_template.jinja").write_bytes(original_source.encode())
        special_tokens = {"bos_token": "<|bos|>", "eos_token": "<|im_end|>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(special_tokens))
        model = tiny(template=source)
        exam = Exam(lab, Settings().changed(model=model, threads=1, **settings), messages=list(messages))
        return template(exam, Original("original", tmp_path, exam.header))

    return run


@pytest.mark.parametrize(
    ("source", "original_source"),
    [
        (CHATML.replace("<|im_end|>\n", "<|im_end|>"), CHATML),
        (CHATML.replace("<|im_end|>", "\n\n<|im_end|>"), CHATML),
        (with_content("m.content.rstrip()"), CHATML),
        (with_content("m.content.strip('\\n')"), CHATML),
        (CHATML, with_content("m.content | trim")),
    ],
)
def test_the_templates_own_whitespace_is_a_warning(source, original_source, compare):
    result = compare(source, original_source)
    assert (result.status, "only in whitespace" in result.summary) == ("warn", True), result.summary
    assert result.evidence["original_template"] == original_source
    assert "changes_this_prompt" not in result.evidence


def test_gpt_oss_without_the_blank_line_after_its_instructions(compare, templates):
    original_source = templates["openai-gpt-oss-120b"]
    source = replaced(original_source, '{{- developer_message }}\n        {{- "\\n\\n" }}', "{{- developer_message }}")
    without_system = compare(source, original_source, GREETING)
    with_system = compare(source, original_source, GREETING, system="Be brief.")
    assert (without_system.status, without_system.evidence["changes_this_prompt"]) == ("warn", False)
    assert (with_system.status, with_system.evidence["changes_this_prompt"]) == ("warn", True)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (with_content("m.content[:2000]"), "cuts a user's message at 2,000 characters"),
        (with_content("m.content[:65536]"), "cuts a user's message at 65,536 characters"),
        (with_content("m.content[-2000:]"), "to its last 2,000 characters"),
        (with_content("m.content if m.content | length < 900 else m.content[:400] ~ '…' ~ m.content[-400:]"), "middle"),
        (with_content("m.content[:500] if m.role == 'system' else m.content"), "cuts a system message at 500"),
        (with_content("m.content[:500] if m.role == 'tool' else m.content"), "cuts a tool's result at 500"),
        (with_content("m.content.replace('    ', ' ')"), "changes the indentation"),
        (with_content("m.content.replace('\t', '    ')"), "changes the indentation"),
        (with_content("m.content.split() | join(' ')"), "changes the indentation"),
        (with_content("m.content | trim"), "trims the indentation from the first line"),
        (with_content("m.content | e"), "alters the text"),
        (CHATML.replace("in messages", "in messages[-50:]"), "leaves out a user's message"),
        (CHATML.replace("m.role", "m.role | upper"), "it gives '<|im_start|>USER"),
        ("{{ raise_exception('no') if messages | length > 3 }}" + CHATML, "raises an error for three turns"),
    ],
)
def test_what_a_template_does_to_messages_is_named(source, named, compare):
    result = compare(source)
    assert (result.status, named in result.summary) == ("fail", True), result.summary
    assert result.evidence["original_template"] == CHATML


def test_a_harmless_difference_does_not_hide_a_fault(compare):
    result = compare(with_content("m.content[:2000]") + "\n\n")
    assert (result.status, "at 2,000 characters" in result.summary) == ("fail", True)


def test_a_result_in_json_is_still_the_tools_own_text(compare, templates):
    original_source = templates["openai-gpt-oss-120b"]
    source = replaced(original_source, "message.content|tojson", "message.content|replace('    ', ' ')|tojson")
    result = compare(source, original_source)
    assert (result.status, "spacing inside a tool's result" in result.summary) == ("fail", True), result.summary
    unquoted = replaced(original_source, "message.content|tojson", "message.content")
    assert compare(unquoted, original_source).status == "warn"


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "google-gemma-2-2b-it", "meta-llama-Llama-3.1-8B-Instruct"])
def test_a_real_template_passes_as_another_text_and_warns_of_a_further_newline(name, compare, templates):
    original_source = templates[name] + "{{ '' }}"
    same = compare(original_source + "{# a comment #}", original_source, GREETING)
    assert (same.status, same.evidence) == ("pass", {"changes_this_prompt": False})
    assert compare(original_source + "{{ '\\n' }}", original_source).status == "warn"


def test_a_fault_says_whether_it_touches_this_conversation(compare):
    cutting = with_content("m.content[:2000]")
    assert compare(cutting, messages=GREETING).evidence["changes_this_prompt"] is False
    assert compare(cutting, messages=[Message("user", "word " * 500)]).evidence["changes_this_prompt"] is True
    assert compare(None, messages=GREETING).evidence["changes_this_prompt"] is True


def test_a_fault_that_only_this_conversation_shows_is_named_without_quoting_it(compare):
    censoring = with_content("m.content.replace('swordfish', '*********')")
    assert compare(censoring, messages=GREETING).status == "pass"
    result = compare(censoring, messages=[Message("user", "My password is swordfish.")])
    assert (result.status, "alters the text of a user's message" in result.summary) == ("fail", True)
    assert result.evidence["this_prompt"] == {"first_difference": 32, "gguf_length": 75, "original_length": 75}
    assert "password" not in repr(result) and "swordfish" not in repr(result)


@pytest.mark.parametrize(
    ("condition", "settings"),
    [
        ("style == 'terse'", {"chat_template_kwargs": '{"style": "terse"}'}),
        ("tools and tools[0].function.name == 'look_up'", {"tools": TOOLS}),
        ("enable_thinking and messages[0].content == 'Hello'", {"thinking": "on"}),
    ],
)
def test_this_conversation_is_rendered_with_its_settings(condition, settings, compare):
    original_source = "{% if " + condition + " %}Mind!{% endif %}" + CHATML
    assert compare(CHATML, original_source, GREETING).evidence["changes_this_prompt"] is False
    result = compare(CHATML, original_source, GREETING, **settings)
    assert (result.evidence["changes_this_prompt"], result.evidence["original_template"]) == (True, original_source)


def check_tokenizer(lab, model, text):
    exam = Exam(lab, Settings().changed(model=str(model), threads=1), messages=[Message("user", text)])
    result = tokenizer(exam, Original(STARTER, fetch(STARTER, silent), exam.header))
    assert text not in repr(result)
    return result.status, result.evidence["changes_this_prompt"]


def test_a_tokenizer_says_whether_this_conversation_gets_other_ids(lab, starter, tmp_path):
    assert check_tokenizer(lab, starter, "Is Paris large?") == ("pass", False)
    faulty = FAULTS["a word typed as a control token"].plant(starter, tmp_path / "word.gguf")
    assert check_tokenizer(lab, faulty, "Is Rome large?") == ("fail", False)
    damage.set_token_type(faulty, 1, 1)  # the marker that opens each turn is now plain text
    assert check_tokenizer(lab, faulty, "Is Rome large?") == ("fail", True)
