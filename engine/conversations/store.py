"""Conversations in SQLite. docs/chat.md describes the tables."""

import json
import sqlite3
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath

from tokenglass.configs import InputError, paths
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.events import Alternative, Token
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.codec import restored_parts, stored_parts
from tokenglass.engine.text.images import Image

# The database's user_version counts how many of these have run. Add to the list; never change an item.
MIGRATIONS = [
    (
        """CREATE TABLE conversations (
            id TEXT PRIMARY KEY, title TEXT NOT NULL, model TEXT, system TEXT, head TEXT, updated REAL NOT NULL)""",
        """CREATE TABLE messages (
            id TEXT PRIMARY KEY, conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE, parent TEXT,
            role TEXT NOT NULL, created REAL NOT NULL, content TEXT NOT NULL, details TEXT NOT NULL)""",
        "CREATE INDEX messages_by_conversation ON messages (conversation)",
        "CREATE TABLE tokens (message TEXT PRIMARY KEY REFERENCES messages ON DELETE CASCADE, events BLOB NOT NULL)",
        "CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    ),
    (
        "CREATE TABLE images (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE shown (
            message TEXT NOT NULL REFERENCES messages ON DELETE CASCADE, digest TEXT NOT NULL REFERENCES images,
            PRIMARY KEY (message, digest))""",
    ),
]
_SWEEP = "DELETE FROM images WHERE digest NOT IN (SELECT digest FROM shown)"
_TOKEN = ["id", "piece", "raw", "text", "time", "pending", "held", "invalid", "logprob", "entropy", "top", "drafted"]
_TOKEN += ["non_finite", "forced", "masked", "allowed"]
_DAMAGED = "is damaged; move it away to start a new one"
_FAULTS = {
    sqlite3.SQLITE_BUSY: "is locked by another program",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class StoreError(InputError):
    """The database cannot be used. The file is left as it was."""


@dataclass
class Summary:
    id: str
    title: str
    model: str | None
    updated: float
    messages: int
    snippet: str | None = None  # around the words that were searched for
    message: str | None = None  # the id of the message that it is from


class Store:
    """Each call is one transaction on its own connection, so any thread and any number of programs may call."""

    patience = 3.0  # seconds to wait for another program's lock

    def __init__(self) -> None:
        self.path = paths.conversations_file()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self.path.touch(mode=0o600)
            with closing(sqlite3.connect(self.path, timeout=self.patience)) as db:
                db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
                self._migrate(db)
                with db:
                    yield db
        except sqlite3.Error as error:
            fault = _FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, f"cannot be used: {error}")
            raise StoreError(f"{self.path} {fault}") from None
        except OSError as error:
            raise StoreError(f"cannot create {self.path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, zlib.error):
            raise StoreError(f"{self.path} holds a record that cannot be read") from None

    def _migrate(self, db: sqlite3.Connection) -> None:
        if db.execute("PRAGMA user_version").fetchone()[0] == len(MIGRATIONS):
            return
        with db:
            db.execute("BEGIN IMMEDIATE")  # then read the version again: another program may have got here first
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > len(MIGRATIONS):
                raise StoreError(f"{self.path} is version {version}; this Tokenglass reads up to {len(MIGRATIONS)}")
            for statements in MIGRATIONS[version:]:
                for statement in statements:
                    db.execute(statement)
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def save(self, conversation: Conversation, *changed: Entry) -> None:
        """Write the changed messages, and any that the database lacks. Stored tokens leave their entries."""
        c, stored, (entries, head) = conversation, [], conversation.lasting()
        with self._open() as db:
            db.execute(
                """INSERT INTO conversations VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                ON CONFLICT (id) DO UPDATE SET model = ?3, system = ?4, head = ?5, updated = ?6""",
                (c.id, c.title, c.model, c.system, head, time.time()),
            )
            known = {row[0] for row in db.execute("SELECT id FROM messages WHERE conversation = ?", (c.id,))}
            for e in entries:
                if e.id not in known or e in changed or e.tokens is not None:
                    details = e.details | stored_parts(e.role, e.content, e.parts)
                    db.execute(
                        """INSERT INTO messages VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                        ON CONFLICT (id) DO UPDATE SET content = ?6, details = ?7""",
                        (e.id, c.id, e.parent, e.role, e.created, _storable(e.content), json.dumps(details)),
                    )
                for image in (part for part in e.given if isinstance(part, Image) and e.id not in known):
                    db.execute("INSERT OR IGNORE INTO images VALUES (?, ?)", (image.digest, image.data))
                    db.execute("INSERT OR IGNORE INTO shown VALUES (?, ?)", (e.id, image.digest))
                if e.tokens is not None:
                    records = [{key: getattr(token, key) for key in _TOKEN} for token in e.tokens]
                    events = zlib.compress(json.dumps(records, separators=(",", ":")).encode(), 3)
                    db.execute("REPLACE INTO tokens VALUES (?, ?)", (e.id, events))
                    stored.append(e)
        for entry in stored:
            entry.tokens = None

    def retract(self, *entries: Entry) -> None:
        """Delete messages, and any conversation that this leaves empty."""
        with self._open() as db:
            db.executemany("DELETE FROM messages WHERE id = ?", [(entry.id,) for entry in entries])
            empty = "FROM conversations WHERE id NOT IN (SELECT conversation FROM messages)"
            for (key,) in db.execute(f"SELECT id {empty}").fetchall():
                DiskCache(key).clear()
            db.execute(f"DELETE {empty}")
            db.execute(_SWEEP)

    def search(self, words: str = "") -> list[Summary]:
        """The conversations whose title or messages hold every word, newest first."""
        _require_text(words, "the search")
        wanted = words.casefold().split()[:32]
        holds = """ AND (instr(fold(title), ?{0})
            OR EXISTS (SELECT 1 FROM messages WHERE conversation = c.id AND instr(fold(content), ?{0})))"""
        with self._open() as db:
            db.create_function("fold", 1, str.casefold, deterministic=True)  # SQLite's own folds only ASCII
            rows = db.execute(
                f"""SELECT id, title, model, updated, (SELECT count(*) FROM messages WHERE conversation = c.id)
                FROM conversations c WHERE 1 {"".join(holds.format(n + 1) for n in range(len(wanted)))}
                ORDER BY updated DESC""",
                wanted,
            )
            return [Summary(*row + _best(db, row[0], wanted)) for row in rows.fetchall()]

    def find(self, name: str | None) -> str:
        """The id of the conversation whose id starts with `name`, or of the newest."""
        with self._open() as db:
            ids = [row[0] for row in db.execute("SELECT id FROM conversations ORDER BY updated DESC")]
        if name in (None, "last"):
            if not ids:
                raise InputError("there are no conversations yet")
            return str(ids[0])
        if len(matches := [each for each in ids if name and each.startswith(name)]) != 1:
            problem = "matches several conversations" if matches else "is not a conversation's id"
            raise InputError(f"{name!r} {problem}; see `tokenglass conversations list`")
        return str(matches[0])

    def load(self, name: str | None = None) -> Conversation:
        key = self.find(name)
        with self._open() as db:
            query = "SELECT id, title, model, system, head FROM conversations WHERE id = ?"
            *fields, head = db.execute(query, (key,)).fetchone()
            conversation = Conversation(*fields)

            @cache
            def image(digest: str) -> bytes:
                return b"".join(row[0] for row in db.execute("SELECT data FROM images WHERE digest = ?", (digest,)))

            query = "SELECT role, content, parent, id, created, details FROM messages WHERE conversation = ?"
            for role, content, parent, id, created, details in db.execute(f"{query} ORDER BY rowid", (key,)):
                parts = restored_parts((details := dict(json.loads(details))).pop("parts", []), image)
                conversation.add(Entry(role, content, parent, id, created, details, given=parts))
        if head in conversation.entries:
            conversation.head = head
        return conversation

    def tokens(self, entry: Entry) -> list[Token]:
        """A reply's tokens. One that a kill cut short has none."""
        if (held := entry.tokens) is not None:
            return held
        with self._open() as db:
            row = db.execute("SELECT events FROM tokens WHERE message = ?", (entry.id,)).fetchone()
            records = json.loads(zlib.decompress(row[0])) if row else []
            events = [{key: record[key] for key in _TOKEN if key in record} for record in records]
            return [Token(**{**event, "top": [Alternative(*each) for each in event["top"]]}) for event in events]

    def rename(self, key: str, title: str) -> None:
        _require_text(title, "the title")
        if not title.strip():
            raise InputError("the title is empty")
        with self._open() as db:
            db.execute("UPDATE conversations SET title = ? WHERE id = ?", (_storable(title.strip()), key))

    def trace_names(self, key: str) -> set[str]:
        """The file names of the traces of a conversation's replies, on every branch."""
        query = "SELECT json_extract(details, '$.trace') FROM messages WHERE conversation = ? AND json_valid(details)"
        with self._open() as db:
            return {PurePath(path).name for (path,) in db.execute(query, (key,)) if isinstance(path, str)}

    def delete(self, key: str) -> None:
        with self._open() as db:
            db.execute("DELETE FROM conversations WHERE id = ?", (key,))
            db.execute(_SWEEP)
        DiskCache(key).clear()

    def typed(self, most: int = 200) -> list[str]:
        """The user's latest messages, oldest first."""
        query = "SELECT content FROM messages WHERE role = 'user' AND length(content) < 4000 ORDER BY rowid DESC"
        with self._open() as db:
            return [row[0] for row in db.execute(f"{query} LIMIT ?", (most,))][::-1]

    def last_model(self) -> str | None:
        with self._open() as db:
            return next((row[0] for row in db.execute("SELECT value FROM state WHERE key = 'model'")), None)

    def recent_models(self, most: int = 8) -> list[str]:
        query = """SELECT model FROM (
            SELECT model, updated FROM conversations WHERE model IS NOT NULL
            UNION ALL SELECT substr(key, 6), value + 0 FROM state WHERE key GLOB 'used *'
        ) GROUP BY model ORDER BY max(updated) DESC LIMIT ?"""
        with self._open() as db:
            return [row[0] for row in db.execute(query, (most,))]

    def remember_model(self, model: str) -> None:
        with self._open() as db:
            db.execute("REPLACE INTO state VALUES ('model', ?), (?, ?)", (model, f"used {model}", time.time()))


def _best(db: sqlite3.Connection, key: str, wanted: list[str]) -> tuple[str | None, str | None]:
    """A snippet of the latest message with the most of the words, and its id."""
    rows = (
        db.execute("SELECT content, id FROM messages WHERE conversation = ? ORDER BY rowid DESC", (key,))
        if wanted
        else ()
    )
    content, id = max(rows, key=lambda row: sum(word in row[0].casefold() for word in wanted), default=("", None))
    folded = (text := " ".join(content.split())).casefold()
    if (at := min((folded.find(word) for word in wanted if word in folded), default=None)) is None:
        return None, None
    at = max(
        0, bisect_left(range(len(text)), at, key=lambda end: len(text[:end].casefold())) - 30
    )  # folding lengthens ß
    return "…" * (at > 0) + text[at : at + 110] + "…" * (len(text) > at + 110), id


def _require_text(text: str, what: str) -> None:
    if _storable(text) != text:
        raise InputError(f"{what} is not valid UTF-8 text")


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
