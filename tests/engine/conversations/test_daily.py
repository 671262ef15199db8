"""Resuming, exporting and searching."""

import pytest
from markdown_it import MarkdownIt

from support import cli
from tokenglass.engine import InputError
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation


def test_resuming_brings_the_sampling_back_and_a_flag_wins(tiny):
    cli("run", "-m", tiny(), "-t", 1, "-n", 2, "--temp", 0.3, "--top-k", 7, "--image-max-tokens", 64, "--save", "Hi")
    cli("run", "--continue", "--top-k", 9, "And?")
    settings = Store().load().path[-1].details["settings"]
    assert [settings[name] for name in ("temperature", "top_k", "max_tokens", "threads")] == [0.3, 9, 2, None]
    assert settings["image_max_tokens"] == 64


def test_every_model_that_was_opened_is_recent():
    for model in ("a", "b", "c", "a"):
        Store().remember_model(model)
    assert (Store().recent_models(), Store().last_model()) == (["a", "c", "b"], "a")


@pytest.mark.parametrize("fence", ["```python", "~~~~", "1. So:\n\n   ```sh"])
def test_a_cut_reply_is_marked_and_does_not_swallow_the_rest(fence):
    details = {"finish_reason": "length", "label": "Tiny Q8_0", "settings": {"temperature": 0.3, "seed": 5}}
    chat = Conversation()
    for role, text in (("user", "Go \x1b[2J"), ("assistant", f"{fence}\n   print("), ("user", "Thanks")):
        chat.add(Entry(role, text, chat.head, details=details if role == "assistant" else {}))
    page = MarkdownIt().render(chat.as_markdown())
    assert page.count("<h2>User</h2>") == 2 and "<em>This reply was cut short: it reached the token limit" in page
    assert "Tiny Q8_0 · temperature 0.3, seed 5" in page and "␛[2J" in page and "\x1b" not in page


def test_search_has_a_snippet_and_the_branch_that_matched():
    chat = Conversation()
    question = chat.add(Entry("user", "Name a bird"))
    hidden = chat.add(Entry("assistant", "Straße " * 40 + "the Puffin dives " + "deep " * 40, question.id))
    chat.add(Entry("assistant", "A wren", question.id))
    Store().save(chat)
    (found,) = Store().search("puffin")
    assert found.message == hidden.id and "the Puffin dives" in found.snippet and len(found.snippet) < 120
    assert "the Puffin dives" in " ".join(cli("conversations", "search", "puffin").stdout.split())
    again = Store().load()
    again.show_branch_with(found.message)
    assert again.head == hidden.id
    for refused in (Store().search, lambda text: Store().rename(chat.id, text)):
        with pytest.raises(InputError, match="not valid UTF-8"):
            refused(b"caf\xe9".decode(errors="surrogateescape"))
