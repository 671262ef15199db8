import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tokenglass.engine import InputError, Message
from tokenglass.engine.conversations import store as conversation_store
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.store import Store, StoreError
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.events import Alternative, Token
from tokenglass.engine.text.parser import Reasoning, Text, spell


def saved(*texts):
    conversation = Conversation()
    for number, text in enumerate(texts):
        conversation.add(Entry(("user", "assistant")[number % 2], text, conversation.head))
    Store().save(conversation)
    return conversation


def test_a_tree_comes_back_with_its_head_and_tokens():
    conversation = saved("Straße?", "one")
    store = Store()
    tokens = [Token(1, "two", "74776f", "two", 1.5, top=[Alternative(1, "two", -0.5, 1.0, "dry")])]
    second = conversation.add(Entry("assistant", "two", conversation.path[0].id, tokens=tokens))
    conversation.switch(second, -1)
    store.save(conversation)
    again = store.load(conversation.id[:4])
    assert [entry.content for entry in again.path] == ["Straße?", "one"]
    assert store.tokens(again.switch(again.path[-1], 1)) == tokens
    assert [len(store.search(words)) for words in ("STRASSE two", "%", "one three")] == [1, 0, 0]
    assert os.name == "nt" or store.path.stat().st_mode & 0o077 == 0
    store.delete(conversation.id)
    assert b"Stra" not in store.path.read_bytes()
    with pytest.raises(InputError, match="no conversations"):
        store.load()


def test_several_programs_can_create_and_fill_it_at_once():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(saved, "abcdefgh"))
    first = Store().load()
    second = Store().load()
    for copy in (first, second):
        copy.add(Entry("assistant", "reply", copy.head))
        Store().save(copy)
    assert len(Store().search()) == 8 and len(Store().load().entries) == 3


def test_migrations_run_in_order_and_a_newer_version_is_refused(monkeypatch):
    saved("old")
    with monkeypatch.context() as patch:
        patch.setattr(conversation_store, "MIGRATIONS", [*conversation_store.MIGRATIONS, ("CREATE TABLE more (a)",)])
        assert Store().load().title == "old"
    with pytest.raises(StoreError, match="is version 3; this Tokenglass reads up to 2"):
        Store().search()


def test_a_damaged_file_is_named_and_left_alone():
    Store().path.write_bytes(b"precious" * 200)
    with pytest.raises(StoreError, match="is damaged"):
        saved("new")
    assert Store().path.read_bytes() == b"precious" * 200


@pytest.mark.parametrize(("pragma", "fault"), [("query_only = 1", "read-only"), ("max_page_count = 1", "disk is full")])
def test_a_failed_write_is_named_and_loses_nothing(monkeypatch, pragma, fault):
    saved("old")
    connect = sqlite3.connect

    def limited(*arguments, **options):
        db = connect(*arguments, **options)
        with closing(db.execute(f"PRAGMA {pragma}")):
            return db

    monkeypatch.setattr(sqlite3, "connect", limited)
    with pytest.raises(StoreError, match=fault):
        saved("new " * 9000)
    assert [each.title for each in Store().search()] == ["old"]


def test_parts_come_back_and_a_blank_reply_that_an_older_version_saved_is_not_sent():
    conversation = saved("one")
    parts = (Reasoning("a </think> b"), Text("c"))
    conversation.add(Entry("assistant", "", conversation.head, details={"finish_reason": None, "error": "died"}))
    conversation.add(Entry("user", "two", conversation.head))
    conversation.add(Entry("assistant", spell(parts), conversation.head, given=parts))
    Store().save(conversation)
    again = Store().load()
    assert again.path[1].details["error"] == "died"
    assert again.messages(again.head) == [Message("user", [Text("one"), Text("two")]), Message("assistant", parts)]
